"""SGLang's `fused_experts_impl`, on our kernels."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.checkpoint.quantization import Format, Scheme
from sm12x_plugin.core.layers import MX_BLOCK
from sm12x_plugin.engines.dispatch import Trust, cannot_run_mx
from sm12x_plugin.engines.sglang import card, compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.moe.args import SILU_THEN_CLAMP, Activation, Batch, MoeWeights
from sm12x_plugin.moe.op import execute
from sm12x_plugin.moe.validate import parse_activation, validate
from sm12x_plugin.policy import ops
from sm12x_plugin.policy.layers import MoeLayer
from sm12x_plugin.policy.rivals import Rival
from sm12x_plugin.runtime.arguments import (
    UnsupportedError,
    UnsupportedValueError,
    parse_block_shape,
)
from sm12x_plugin.runtime.dtypes import Quantization

Call = dict[str, Any]

trust = Trust(log_once, ours="the plugin's kernels", theirs="SGLang's Triton kernel")
_TRITON = Rival("sglang", "triton")
_FORMATS = {
    Quantization.GROUP: Format.FP8_BLOCK,
    Quantization.TOKEN: Format.FP8_CHANNEL,
    Quantization.TENSOR: Format.FP8_TENSOR,
    Quantization.STATIC: Format.FP8_STATIC,
}

_signature = functools.cache(inspect.signature)


def try_fused_experts(
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Call,
    honoured: frozenset[str],
    options: ops.Options,
) -> torch.Tensor | None:
    """The layer's output, or None, with nothing written, if SGLang's kernel is to compute it."""
    try:
        call = _bind(original, args, kwargs, honoured)
        x = call["hidden_states"]
        if problem := ops.problem("moe", card.capability_of(x), options) or _problem(call):
            raise UnsupportedValueError(problem)
        layer, batch = _layer(call), _batch(call)
        validate(layer, batch, x if call["inplace"] else None)
    except UnsupportedError as error:
        if _is_mx(_signature(original).bind(*args, **kwargs).arguments):
            raise cannot_run_mx(error) from error
        log_once(logging.WARNING, f"SGLang's own kernel runs this MoE layer: {error}")
        return None
    if layer.block != MX_BLOCK and trust.leaves_to(_TRITON, lambda: _name(layer, batch), x.device):
        return None
    out = x if call["inplace"] else torch.empty_like(batch.x)
    if len(x):
        if (plan := trust.moe_plan(layer, batch)) is None:
            return None
        execute(layer, batch, out, plan)
    return out.unflatten(0, call["topk_ids"].shape) if call["no_combine"] else out


def _name(layer: MoeWeights, batch: Batch) -> str:
    """As `sm12x tune` knows an FP8 layer."""
    kind = _FORMATS[layer.quantization(layer.a1_scale)]
    return MoeLayer(*layer.shape(batch.topk_ids.shape[1])[:4], Scheme(kind)).name


def _is_mx(call: Call) -> bool:
    """As `mx.quant_info` marks the layers that SGLang was kept from repacking."""
    marked = getattr(call.get("w1_scale"), "dtype", None) == torch.float8_e8m0fnu
    return marked and tuple(call.get("block_shape") or ()) == MX_BLOCK


def _bind(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: Call, honoured: frozenset[str]
) -> Call:
    """An argument that we do not know, such as a later SGLang's, has to be at its default."""
    signature = _signature(original)
    bound = signature.bind(*args, **kwargs)
    for name, value in bound.arguments.items():
        default = signature.parameters[name].default
        if name not in honoured and not (type(value) is type(default) and value == default):
            shown = name if isinstance(value, torch.Tensor) else f"{name}={value!r}"
            raise UnsupportedValueError(f"kernel does not support {shown}")
    bound.apply_defaults()
    return bound.arguments


def _problem(call: Call) -> str | None:
    if not call["use_fp8_w8a8"]:
        return "its weights are not FP8"
    if call.get("w2_block_shape") and not call["block_shape"]:
        return "kernel does not support scale blocks for w2 alone"
    if call["no_combine"] and call["inplace"]:
        return "no_combine cannot be in place"
    allocates = not (call["inplace"] or call["no_combine"])
    if allocates and compat.is_symmetric_memory_enabled():
        return "kernel does not allocate its output in symmetric memory"
    return card.determinism_problem()


def _layer(call: Call) -> MoeWeights:
    factor, block = (
        call["routed_scaling_factor"],
        parse_block_shape(call["block_shape"], _is_mx(call)),
    )
    down_block = parse_block_shape(call.get("w2_block_shape"), _is_mx(call))
    # Under expert parallelism the ids are local, and -1 for the routes that other ranks serve.
    spread = compat.get_parallel().moe_ep_size if call["filter_expert"] else 1
    return MoeWeights(
        call["w1"],
        call["w2"],
        call["w1_scale"],
        call["w2_scale"],
        block=block,
        per_token=call["per_channel_quant"],
        a1_scale=call["a1_scale"],
        a2_scale=call["a2_scale"],
        activation=activation_of(call),
        weight_gate_up=call["apply_router_weight_on_input"],
        output_scale=None if call["no_combine"] or factor in (None, 1) else float(factor),
        down_block=None if down_block == block else down_block,
        global_experts=len(call["w2"]) * spread if spread > 1 else None,
    )


def activation_of(call: Call) -> Activation:
    name, alpha = call["activation"], call["gemm1_alpha"]
    gemm1_limit, swiglu_limit = call["gemm1_limit"], call["swiglu_limit"]
    if alpha is None and gemm1_limit is None:
        # The op always rounds the activated gate, which is all that "silu_rounded" asks.
        plain = name == "silu_rounded" and swiglu_limit is None
        return parse_activation("silu" if plain else name, swiglu_limit, None, None)
    if name != "silu" or swiglu_limit is not None or gemm1_limit is None:
        raise UnsupportedValueError(
            f"kernel does not support this mix of limits and alpha for {name}"
        )
    if alpha is None:
        return parse_activation(name, gemm1_limit, None, None)._replace(name=SILU_THEN_CLAMP)
    if call["gate_up_interleaved"]:
        raise UnsupportedValueError("kernel does not support interleaved gate and up rows")
    return parse_activation(name, gemm1_limit, alpha, 1)


def _batch(call: Call) -> Batch:
    x, weights, ids = call["hidden_states"], call["topk_weights"], call["topk_ids"]
    if not call["no_combine"]:
        return Batch(x, weights.contiguous(), ids.contiguous())
    # Each route becomes a token with one expert, which leaves nothing to sum.
    weighted = call["apply_router_weight_on_input"] or call.get("no_combine_keep_router_weight")
    return Batch(
        x.repeat_interleave(ids.shape[1], dim=0),
        weights.reshape(-1, 1).contiguous() if weighted else None,
        ids.reshape(-1, 1).contiguous(),
    )


def takes(layer: Any, options: ops.Options) -> bool:
    """For a FusedMoE that has its config, and no weights yet."""
    if problem := _mx_problem(layer.moe_runner_config, options):
        log_once(logging.INFO, f"SGLang's own kernel runs this MX MoE layer: {problem}")
    return problem is None


def _mx_problem(config: Any, options: ops.Options) -> str | None:
    if problem := ops.problem("moe", torch.cuda.get_device_capability(), options):
        return problem
    if (runner := compat.get_moe_runner_backend().value) not in ("auto", "triton"):
        return f"the plugin serves only the Triton runner, not {runner}"
    if not compat.get_moe_a2a_backend().is_none():
        return "kernel does not support an all-to-all backend"
    if compat.is_symmetric_memory_enabled():
        return "kernel does not allocate its output in symmetric memory"
    if compat.get_lora().enable_lora:
        return "kernel does not support LoRA"
    if not config.is_gated:
        return "kernel does not support an activation without a gate"
    try:
        activation_of(vars(config) | {"gemm1_limit": config.gemm1_clamp_limit})
    except UnsupportedError as error:
        return str(error)
    sizes = config.hidden_size, config.intermediate_size_per_partition
    return ops.mx_size_problem(*sizes) or card.determinism_problem()


def quant_info(
    w13: torch.Tensor, w2: torch.Tensor, w13_scale: torch.Tensor, w2_scale: torch.Tensor
) -> Any:
    if w13.dtype == torch.int8:
        w13, w2 = w13.view(torch.uint8), w2.view(torch.uint8)
    return compat.TritonMoeQuantInfo(
        w13_weight=w13,
        w2_weight=w2,
        use_fp8_w8a8=True,
        w13_scale=w13_scale.view(torch.float8_e8m0fnu),
        w2_scale=w2_scale.view(torch.float8_e8m0fnu),
        block_shape=list(MX_BLOCK),
    )
