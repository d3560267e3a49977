"""Runs the batches of a DeepSeek-V4 or V4.1 attention layer that only decode as one op of ours.

The hook is on the base class, so it serves whichever attention backend the card has. The
all-reduce stays vLLM's.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sm12x_plugin.autotune.bind import BoundLayer, Offer, bind
from sm12x_plugin.core.formats import Layout
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.enable import last_config
from sm12x_plugin.engines.vllm.ops import attention_tensors as read
from sm12x_plugin.engines.vllm.ops.attention_baseline import OpBesideVllm, rows_a_page
from sm12x_plugin.engines.vllm.server import SERVER
from sm12x_plugin.ops.attention.args import Layer, Tokens, is_ring, signature
from sm12x_plugin.ops.attention.op import AttentionOp, execute
from sm12x_plugin.ops.attention.spec import MAX_ATTENTION_TOKENS, AttentionSpec
from sm12x_plugin.ops.attention.synthetic import meta_caches
from sm12x_plugin.ops.attention.validate import validate
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.arguments import UnsupportedError

_WHAT = "this attention layer"


def forward(
    original: Callable[..., Tensor],
    self: Any,
    positions: Tensor,
    hidden_states: Tensor,
    *rest: Any,
    **options: Any,
) -> Tensor:
    """Return the layer's output, from the faster kernels."""
    call = _read(self, positions, hidden_states) if _is_allowed() else None
    if call and (plan := _bound(self, *call).plan_for(hidden_states, len(hidden_states))):
        out, is_shared = execute(*call, plan), self.wo_b.reduce_results and self.wo_b.tp_size > 1
        return compat.tensor_model_parallel_all_reduce(out) if is_shared else out
    return original(self, positions, hidden_states, *rest, **options)


def _is_allowed() -> bool:
    options = None if torch.compiler.is_compiling() else SERVER.options()
    return options is not None and AttentionSpec.op in options.ops


def _read(module: Any, positions: Tensor, x: Tensor) -> tuple[Layer, Tokens] | None:
    """Return a call as our op takes it, or None if vLLM's layer is to run it."""
    context, config = compat.get_forward_context(), last_config()
    if config is None or OpBesideVllm.is_running:
        return None
    if context.attn_metadata is None:  # The profile run, which comes before any cache.
        with contextlib.suppress(UnsupportedError):
            layer = read.layer_of(module, config)
            if not layer.spec.why_unsupported():
                rows = read.by_cache(module, lambda owner: rows_a_page(owner, config))
                like = AttentionOp(layer._replace(caches=meta_caches(layer.spec, rows)))
                SERVER.compile_ahead(like, _baseline_of(module))
    # A piecewise graph is replayed for batches with prefills too.
    is_piecewise = context.cudagraph_runtime_mode == compat.CUDAGraphMode.PIECEWISE
    if is_piecewise or not isinstance(context.attn_metadata, dict):
        return None
    window = context.attn_metadata[module.swa_cache_layer.prefix]
    is_decode = not window.num_prefills and window.num_decode_tokens == len(x)
    if not (is_decode and 0 < len(x) <= MAX_ATTENTION_TOKENS):
        return None
    try:
        metadata = read.by_cache(module, lambda owner: context.attn_metadata[owner.prefix])
        layer = read.with_tables(read.layer_of(module, config), metadata)
    except UnsupportedError as error:
        SERVER.leave(_WHAT, error)
        return None
    # All of a batch's states are saved before any is read, so a ring needs a row to spare.
    ring = layer.caches.states if is_ring(layer.spec, "states") else None
    if ring is not None and window.max_decode_query_len >= ring.shape[1]:
        return None
    return layer, read.tokens_of(module, layer.spec, x, positions, metadata)


def _baseline_of(module: Any) -> Baseline:
    backend = module.get_attn_backend().get_name()
    return compat.ENGINE.identify(backend, backend.lower(), layout=Layout.AS_LOADED)


def _bound(module: Any, layer: Layer, batch: Tokens) -> BoundLayer:
    key = signature(layer, batch), module.get_attn_backend().get_name()
    if (bound := SERVER.layers.get(key)) is not None:
        return bound

    def describe() -> OpBesideVllm:
        validate(layer, batch)
        return op

    op = OpBesideVllm(module, layer, last_config())
    offer = Offer(describe, None, _baseline_of(module), op.run_vllms)
    return bind(SERVER, key, offer, batch.x, len(batch.x))
