"""Has each of SGLang's ranks score a share of the indexer's prefill rows.

SGLang can already do that for V3.2, GLM-5 and V4.1, but leaves it off. For those, the hooks only
turn it on for the batches where it pays.
"""

import logging
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from sm12x_plugin.comm import indexer
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.server import SERVER

# By the name of the group that shares attention. A drafter may have another one than its target.
_splits: dict[str, indexer.IndexerSplit | None] = {}


def set_up(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Check and time the gather before the ranks load a model that has an indexer."""
    if getattr(self.model_config.hf_text_config, "index_topk", None):
        parallel = compat.get_parallel()
        if (group := parallel.attn_tp_group).world_size > 1 and group.unique_name not in _splits:
            _splits[group.unique_name] = indexer.set_up(SERVER, group, _obstacle(parallel))
    return original(self, *args, **kwargs)


def _obstacle(parallel: Any) -> str | None:
    if parallel.attn_cp_size * parallel.dcp_size > 1:
        return "context parallelism already divides its work"
    nccl = parallel.attn_tp_group.pynccl_comm
    return "SGLang has no NCCL communicator" if nccl is None or not nccl.available else None


def _split_for(batch: Any) -> indexer.IndexerSplit | None:
    """Return this rank's split, if it has one and the batch is a prefill."""
    if not _splits or torch.compiler.is_compiling():
        return None
    if not batch.forward_mode.is_extend_without_speculative() or batch.seq_lens_cpu is None:
        return None
    return _splits.get(compat.get_parallel().attn_tp_group.unique_name)


def _shares(batch: Any, tokens_a_key: int, layer: Any, lists: int = 1) -> indexer.Shares | None:
    """Return the ranks' shares of a batch, if they pay and no CUDA graph is being captured."""
    if (split := _split_for(batch)) is None:
        return None
    lengths, new_tokens = tuple(batch.seq_lens_cpu.tolist()), tuple(batch.extend_seq_lens_cpu)
    prefill = indexer.Prefill(lengths, new_tokens, tokens_a_key)
    # Every indexer's heads have 128 values.
    shares = split.shares(prefill, layer.n_heads * 128, lists * layer.index_topk)
    if shares is None or torch.cuda.is_current_stream_capturing():
        return None
    SERVER.log(logging.INFO, indexer.HAS_SPLIT)
    return shares


def split_v32(
    original: Callable[..., Any], self: Any, forward_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    """Have SGLang split the rows of V3.2 or GLM-5, unless the model has a rule of its own."""
    if self.tp_split_min_rows is not None or not _shares(forward_batch, 1, self):
        return original(self, forward_batch, *args, **kwargs)
    with mock.patch.object(self, "tp_split_min_rows", indexer.FEWEST_ROWS):
        return original(self, forward_batch, *args, **kwargs)


def split_v41(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Have SGLang split the rows of V4.1, unless the user has set its switch."""
    given = dict(zip(compat.V41_INDEXER_PARAMETERS[1:], args, strict=False)) | kwargs
    switch = compat.envs.SGLANG_OPT_DSV4_INDEXER_TP_SHARD
    # Layers share candidates, so they all decide alike: as one with the fewest keys would.
    may_split = kwargs.get("allow_row_shard") and not switch.is_set()
    if not (may_split and _shares(given["forward_batch"], 2, given["layer"].indexer, lists=2)):
        return original(self, *args, **kwargs)
    with switch.override(True):
        return original(self, *args, **kwargs)


def split_v4(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Split the rows of V4 by giving each of the other ranks' rows one key, as padding has."""
    given = dict(zip(compat.V4_INDEXER_PARAMETERS[1:], args, strict=False)) | kwargs
    batch, layer = given["forward_batch"], given["c4_indexer"]
    if (split := _split_for(batch)) is None or not _can_shorten_rows(self, batch, layer):
        return original(self, *args, **kwargs)
    metadata, core = self.forward_metadata.indexer_metadata, self.forward_metadata.core_metadata
    lists = core.c4_sparse_page_indices, core.c4_sparse_raw_indices
    outputs = [picks for picks in lists if picks is not None]
    if not (shares := _shares(batch, metadata.compress_ratio, layer, len(outputs))):
        return original(self, *args, **kwargs)
    own, lengths = shares.of(split.rank), torch.ones_like(metadata.compressed_seq_lens)
    lengths[own] = metadata.compressed_seq_lens[own]
    with mock.patch.object(metadata, "compressed_seq_lens", lengths):
        original(self, *args, **kwargs)
    for picks in outputs:
        split.fill_in(picks, shares)


def _can_shorten_rows(backend: Any, batch: Any, layer: Any) -> bool:
    """Return whether the rows' lengths are read only by kernels, as they are by default on sm_12x.

    DeepGEMM and the newer top-k have schedules, which were made for the real lengths.
    """
    metadata = backend.forward_metadata.indexer_metadata
    return (
        compat.envs.SGLANG_OPT_USE_TILELANG_INDEXER.get()
        and not (layer.use_fp4_indexer or metadata.use_topk_v2 or metadata.use_prefill_cuda_graph)
        and len(metadata.compressed_seq_lens) >= sum(batch.extend_seq_lens_cpu)
        # These two read the picks before they are gathered.
        and backend.hisparse_coordinator is None
        and compat.get_global_indexer_capturer() is None
    )
