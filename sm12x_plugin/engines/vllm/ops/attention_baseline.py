"""Runs vLLM's own attention layer on made-up requests, for the start's check and the race.

vLLM's builders make the metadata, and our op reads it as it would a real batch's. The server's
caches are never touched.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor

from sm12x_plugin.autotune.timing import BaselineError
from sm12x_plugin.core.worker import one_line
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.ops import attention_tensors as read
from sm12x_plugin.ops.attention.args import Attended, Layer, Tokens
from sm12x_plugin.ops.attention.caches import slots_in
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.attention.plan import Plan
from sm12x_plugin.ops.attention.spec import BLOCK
from sm12x_plugin.runtime.arguments import UnsupportedError


class OpBesideVllm(AttentionOp):
    """The attention op for a layer of a running model. Its copies are the model's like layers."""

    # While vLLM's layer runs for a comparison, the hook passes its call through.
    is_running: ClassVar[bool] = False

    def __init__(self, module: Any, pattern: Layer, config: Any) -> None:
        super().__init__(pattern)
        self.module, self.config, self.device = module, config, pattern.window.device
        self.longest = min(self.longest, 1 + config.num_speculative_tokens)
        self._staged: Layer | None = None
        self._peers = itertools.cycle(self._like_layers())
        # By the address of a copy's first weight, and by that of a batch's positions.
        self._modules: dict[int, Any] = {}
        self._metadata: dict[int, tuple[Tensor, list[Any]]] = {}

    def copy(self, weights: Layer) -> Layer:
        """Return the next layer of this kind, with made-up caches. Its weights are not copied."""
        if self._staged is None:
            generator = torch.Generator(self.device).manual_seed(0)
            self._staged = self.requests.with_caches(self.pattern, generator)
        module, layer = next(self._peers)
        self._modules[layer.qkv.values.data_ptr()] = module
        pairs = zip(layer.compressors, self._staged.compressors, strict=True)
        compressors = [
            staged._replace(weight=own.weight, bias=own.bias, norm=own.norm)
            for own, staged in pairs
        ]
        return layer.with_compressors(compressors)._replace(window=self._staged.window)

    def batch(self, tokens: int, at_edges: bool, generator: torch.Generator) -> Tokens:
        length = self.length(tokens)
        _, on_host = self.requests.places(tokens, length, at_edges)
        made_up = super().batch(tokens, at_edges, generator)
        layer = self.requests.with_tables(self.pattern, self.device)
        # Each cache's block table, and the tokens in one of its pages.
        tables = [(self.requests.window_table(layer, self.device), layer.window.shape[1])]
        for each in layer.compressors:
            tables.append((each.state_table, each.states.shape[1]))
            tables.append((each.key_table, each.keys.shape[1] * self.spec.ratio))
        lengths, owners = on_host[length - 1 :: length] + 1, read.cache_owners(self.module)
        try:
            metadata = [
                self._build(owner, table[: len(lengths)], page_tokens, made_up, lengths)
                for owner, (table, page_tokens) in zip(owners, tables, strict=True)
            ]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # vLLM's builders fail with errors of every type.
            raise BaselineError(f"vLLM built no metadata for a test: {one_line(error)}") from error
        self._metadata[made_up.positions.data_ptr()] = made_up.positions, metadata
        return read.tokens_of(made_up.x, made_up.positions, metadata)

    def run(self, weights: Layer, batch: Tokens, plan: Plan, out: Any = None) -> Attended:
        if built := self._metadata.get(batch.positions.data_ptr()):
            weights = read.with_tables(weights, built[1])
        return super().run(weights, batch, plan, out)

    def run_vllms(self, weights: Layer, batch: Tokens) -> Attended:
        """Run vLLM's layer as far as the input of its output projection."""
        module = self._modules[weights.qkv.values.data_ptr()]
        owners, (_, metadata) = (
            read.cache_owners(module),
            self._metadata[batch.positions.data_ptr()],
        )

        def quantize(heads: Tensor, positions: Tensor) -> Any:
            return compat.fused_inv_rope_fp8_quant(
                heads,
                positions,
                module.rotary_emb.cos_sin_cache,
                n_groups=module.n_local_groups,
                heads_per_group=module.n_local_heads // module.n_local_groups,
                nope_dim=module.nope_head_dim,
                rope_dim=module.rope_head_dim,
                quant_group_size=BLOCK,
                tma_aligned_scales=module._tma_aligned_scales,
            )

        by_name = {owner.prefix: each for owner, each in zip(owners, metadata, strict=True)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(compat.set_forward_context(by_name, self._alone()))
            stack.enter_context(mock.patch.object(OpBesideVllm, "is_running", True))
            stack.enter_context(mock.patch.object(module, "_o_proj", quantize))
            for owner, cache in zip(owners, weights.caches, strict=True):
                stack.enter_context(mock.patch.object(owner, "kv_cache", cache))
            values, scales = module.forward(batch.positions, batch.x)
        return Attended(values, scales)

    def outcome(self, call: Callable[[], Attended], weights: Layer, batch: Tokens) -> list[Tensor]:
        """Find vLLM's picks too. It leaves their positions in a buffer that all layers share."""

        def with_picks() -> Attended:
            out, compressor = call(), weights.compressor
            if out.picks is not None or not (weights.indexer and compressor):
                return out
            keys = self.module.topk_indices_buffer[: len(batch.x), : self.spec.top_k]
            where = compressor.key_table, compressor.keys.shape[1], batch.requests[:, None]
            return out._replace(picks=slots_in(*where, keys.clamp(min=0)).where(keys >= 0, -1))

        return super().outcome(with_picks, weights, batch)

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

    def _build(
        self, owner: Any, table: Tensor, page_tokens: int, batch: Tokens, lengths: Tensor
    ) -> Any:
        """Have vLLM build one cache's metadata, for requests of these lengths."""
        config, tokens = self._alone(), len(batch.x)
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
            slot_mapping=slots_in(table, page_tokens, batch.requests, batch.positions),
            positions=batch.positions,
        )
        return builder(spec, [owner.prefix], config, self.device, **width).build(0, common)
