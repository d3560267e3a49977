"""Runs vLLM's own attention layer on made-up requests, for the start's check and the race.

vLLM's builders make the metadata, and our op reads it as it would a real batch's. The server's
caches are never touched.
"""

import contextlib
import copy
import itertools
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor

from sm12x_plugin.autotune.timing import BaselineError
from sm12x_plugin.core.worker import one_line
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.ops import attention_tensors as read
from sm12x_plugin.ops.attention.args import ByCache, Layer, Tokens, is_ring
from sm12x_plugin.ops.attention.caches import slots_in
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.attention.plan import Plan
from sm12x_plugin.ops.attention.synthetic import tokens_a_page
from sm12x_plugin.runtime.arguments import UnsupportedError


def rows_a_page(owner: Any, config: Any) -> int:
    """Return the rows in a page of a cache that vLLM is about to make."""
    return owner.get_kv_cache_config(config).spec.num_states


class OpBesideVllm(AttentionOp):
    """The attention op for a layer of a running model. Its copies are the model's like layers."""

    # While vLLM's layer runs for a comparison, the hook passes its call through.
    is_running: ClassVar[bool] = False

    def __init__(self, module: Any, pattern: Layer, config: Any) -> None:
        super().__init__(pattern)
        self.module, self.config, self.device = module, config, pattern.sink.device
        self.longest = min(self.longest, 1 + config.num_speculative_tokens)
        self._staged: Layer | None = None
        self._peers = itertools.cycle(self._like_layers())
        # By the address of a copy's first weight, and by that of a batch's positions.
        self._modules: dict[int, Any] = {}
        self._metadata: dict[int, tuple[Tensor, ByCache]] = {}

    def copy(self, weights: Layer) -> Layer:
        """Return the next layer of this kind, with made-up caches. Its weights are not copied."""
        if self._staged is None:
            generator = torch.Generator(self.device).manual_seed(0)
            self._staged = self.requests.with_caches(self.pattern, generator)
        module, layer = next(self._peers)
        self._modules[layer.qkv.values.data_ptr()] = module
        return layer._replace(caches=self._staged.caches, tables=self._staged.tables)

    def batch(self, tokens: int, at_edges: bool, generator: torch.Generator) -> Tokens:
        length = self.length(tokens)
        _, on_host = self.requests.places(tokens, length, at_edges)
        made_up, lengths = super().batch(tokens, at_edges, generator), on_host[length - 1 :: length]
        tables, built = self.requests.tables(self.pattern.caches, self.device), {}
        try:
            for name, table in tables.present().items():
                built[name] = self._build(name, table[: len(lengths)], made_up, lengths + 1)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # vLLM's builders fail with errors of every type.
            raise BaselineError(f"vLLM built no metadata for a test: {one_line(error)}") from error
        metadata = ByCache(**built)
        self._metadata[made_up.positions.data_ptr()] = made_up.positions, metadata
        batch = read.tokens_of(self.module, self.spec, made_up.x, made_up.positions, metadata)
        return batch._replace(picks=made_up.picks, candidates=made_up.candidates)

    def run(self, weights: Layer, batch: Tokens, plan: Plan, out: Any = None) -> Tensor:
        if built := self._metadata.get(batch.positions.data_ptr()):
            weights = read.with_tables(weights, built[1])
        return super().run(weights, batch, plan, out)

    def run_vllms(self, weights: Layer, batch: Tokens) -> Tensor:
        """Run vLLM's layer as far as its all-reduce."""
        module = self._modules[weights.qkv.values.data_ptr()]
        _, metadata = self._metadata[batch.positions.data_ptr()]
        by_prefix, changes = {}, [(OpBesideVllm, "is_running", True)]
        changes.append((module.wo_b, "reduce_results", False))
        for name, owner in read.by_cache(module).present().items():
            by_prefix[owner.prefix] = getattr(metadata, name)
            changes.append((owner, "kv_cache", getattr(weights.caches, name)))
        # All layers share these two buffers, and the step that is under way still needs them.
        lists = {"topk_indices_buffer": batch.picks, "candidate_blocks": batch.candidates}
        for part, (name, own) in itertools.product(module.modules(), lists.items()):
            if own is not None and getattr(part, name, None) is not None:
                changes.append((part, name, own))
        with contextlib.ExitStack() as stack:
            stack.enter_context(compat.set_forward_context(by_prefix, self._alone()))
            for change in changes:
                stack.enter_context(mock.patch.object(*change))
            return module.forward(batch.positions, batch.x)

    def _like_layers(self) -> Any:
        yield self.module, self.pattern
        for module in self.config.compilation_config.static_forward_context.values():
            if type(module) is type(self.module) and module is not self.module:
                with contextlib.suppress(UnsupportedError):
                    if (layer := read.layer_of(module, self.config)).spec == self.spec:
                        yield module, layer

    def _alone(self) -> Any:
        """Return the config for a rank that asks no other, with room for just our batches."""
        config = copy.copy(self.config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.data_parallel_size = 1
        config.scheduler_config = scheduler = copy.copy(config.scheduler_config)
        scheduler.max_num_seqs = scheduler.max_num_batched_tokens = self.spec.max_tokens
        return config

    def _build(self, cache: str, table: Tensor, batch: Tokens, lengths: Tensor) -> Any:
        """Have vLLM build one cache's metadata, for requests of these lengths."""
        config, tokens = self._alone(), len(batch.x)
        owner = getattr(read.by_cache(self.module), cache)
        page_tokens = tokens_a_page(self.spec, cache, getattr(self.pattern.caches, cache))
        places = batch.positions % page_tokens if is_ring(self.spec, cache) else batch.positions
        # Since it made its caches, vLLM has set the config's block size to the smallest of theirs.
        with mock.patch.object(config.cache_config, "block_size", page_tokens):
            spec = owner.get_kv_cache_config(config).spec.copy_with_new_block_size(page_tokens)
        builder = owner.get_attn_backend().get_builder_cls()
        width = dict(block_table_width=table.shape[1]) if builder.requires_block_table_width else {}
        starts = torch.arange(0, tokens + 1, tokens // len(table), dtype=torch.int32, device="cpu")
        common = compat.CommonAttentionMetadata(
            query_start_loc=starts.to(self.device),
            query_start_loc_cpu=starts,
            seq_lens=lengths.int().to(self.device),
            seq_lens_cpu_upper_bound=lengths.int(),
            num_reqs=len(table),
            num_actual_tokens=tokens,
            max_query_len=tokens // len(table),
            max_seq_len=int(lengths.max()),
            block_table_tensor=table,
            slot_mapping=slots_in(table, page_tokens, batch.requests, places),
            positions=batch.positions,
        )
        return builder(spec, [owner.prefix], config, self.device, **width).build(0, common)
