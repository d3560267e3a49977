"""Has each of vLLM's ranks score a share of the indexer's prefill rows.

vLLM's own function does the scoring. It is handed just the chunks of this rank's rows.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from sm12x_plugin.comm import indexer
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.server import SERVER

# By the name of a tensor-parallel group. A drafter may have another group than its target.
_splits: dict[str, indexer.IndexerSplit | None] = {}


class _Chunks(list[Any]):
    """vLLM's chunks of a prefill, with the requests that they were cut from."""

    prefill: indexer.Prefill


def set_up(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Check and time the gather as the ranks build their first indexer."""
    original(*args, **kwargs)
    group = compat.get_tp_group()
    if group.world_size > 1 and group.unique_name not in _splits:
        _splits[group.unique_name] = indexer.set_up(SERVER, group, _obstacle(group))


def _obstacle(group: Any) -> str | None:
    parallel = compat.get_current_vllm_config_or_none().parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "context parallelism already divides its work"
    nccl = getattr(group.device_communicator, "pynccl_comm", None)
    return "vLLM has no NCCL communicator" if nccl is None or nccl.disabled else None


def build(
    original: Callable[..., Any],
    self: Any,
    common_prefix_len: int,
    common_attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Note the requests' lengths in a step's metadata, which keeps them only on the GPU."""
    metadata = original(self, common_prefix_len, common_attn_metadata, *args, **kwargs)
    # With ShardQ, the chunks already hold only this rank's rows.
    if metadata.prefill is not None and getattr(metadata.prefill, "shardq_split", None) is None:
        requests = slice(metadata.num_decodes, metadata.num_decodes + metadata.num_prefills)
        metadata.prefill.chunks = chunks = _Chunks(metadata.prefill.chunks)
        chunks.prefill = indexer.Prefill(
            tuple(common_attn_metadata.seq_lens_cpu_upper_bound[requests].tolist()),
            tuple(common_attn_metadata.query_start_loc_cpu.diff()[requests].tolist()),
            self.compress_ratio,
        )
    return metadata


def forward(
    original: Callable[..., Any], self: Any, hidden_states: Any, q_quant: Any, *rest: Any, **kw: Any
) -> Any:
    """Run the indexer layer of V4 or V4.1."""
    if torch.compiler.is_compiling():
        return original(self, hidden_states, q_quant, *rest, **kw)
    # V4.1's later layers read the candidate blocks, and may divide the rows in another way.
    outputs = [self.topk_indices_buffer, *[self.candidate_blocks] * self.candidate_write]
    return _split(
        lambda: original(self, hidden_states, q_quant, *rest, **kw),
        self.k_cache.prefix,
        q_quant[0] if isinstance(q_quant, tuple) else q_quant,
        outputs,
    )


def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the indexer of V3.2 or GLM-5, whose attention calls vLLM's function itself."""
    given = dict(zip(compat.INDEXER_PARAMETERS, args, strict=False)) | kwargs
    prefix, query, picks = given["k_cache_prefix"], given["q_quant"], given["topk_indices_buffer"]
    return _split(lambda: original(*args, **kwargs), prefix, query, [picks])


def _split(
    run: Callable[[], Any], prefix: str, query: torch.Tensor, outputs: list[torch.Tensor]
) -> Any:
    """Run the indexer on this rank's rows and gather the outputs, or on all if that is faster."""
    by_layer = compat.get_forward_context().attn_metadata
    metadata: Any = by_layer.get(prefix) if isinstance(by_layer, dict) else None
    chunks = getattr(getattr(metadata, "prefill", None), "chunks", None)
    if not (_splits and isinstance(chunks, _Chunks)):
        return run()
    split, picks = _splits.get(compat.get_tp_group().unique_name), sum(o.shape[1] for o in outputs)
    shares = split and split.shares(chunks.prefill, query[0].numel(), picks)
    if not (split and shares) or torch.cuda.is_current_stream_capturing():
        return run()
    first, own = metadata.num_decode_tokens, shares.of(split.rank)
    narrowed = list(_narrowed(chunks, first + own.start, first + own.stop))
    with mock.patch.object(metadata.prefill, "chunks", narrowed):
        result = run()
    for output in outputs:
        split.fill_in(output[first:], shares)
    SERVER.log(logging.INFO, indexer.HAS_SPLIT)
    return result


def _narrowed(chunks: list[Any], start: int, end: int) -> Iterator[Any]:
    """Yield the parts of vLLM's chunks that lie in these rows of the batch."""
    is_first = True
    for chunk in chunks:
        first, last = max(start, chunk.token_start), min(end, chunk.token_end)
        if first < last:
            rows = slice(first - chunk.token_start, last - chunk.token_start)
            yield dataclasses.replace(
                chunk,
                token_start=first,
                token_end=last,
                # Copies, as a Triton kernel would be compiled again for a misaligned view.
                cu_seqlen_ks=chunk.cu_seqlen_ks[rows].clone(),
                cu_seqlen_ke=chunk.cu_seqlen_ke[rows].clone(),
                # Only a request's first chunk gathers its keys, and that may be another rank's.
                skip_kv_gather=chunk.skip_kv_gather and not is_first,
            )
            is_first = False
