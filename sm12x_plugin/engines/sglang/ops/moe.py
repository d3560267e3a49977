"""SGLang's `fused_experts_impl`, on our kernels."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch

from sm12x_plugin.autotune.experts import decline, try_experts
from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import Block, WeightFormat
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.hooks import FUSED_EXPERTS
from sm12x_plugin.engines.sglang.server import SERVER
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.spec import SILU_THEN_CLAMP, Activation, MoeSpec
from sm12x_plugin.ops.moe.validate import parse_activation, parse_format
from sm12x_plugin.runtime.arguments import (
    UnsupportedError,
    UnsupportedValueError,
    parse_block_shape,
)

Call = dict[str, Any]

_TRITON = compat.ENGINE.baseline("moe", "fp8", "triton")
# The arguments of a call that our kernels honour. Only newer releases have the last two.
_HONOURED = frozenset(
    (
        *FUSED_EXPERTS.parameters,
        *FUSED_EXPERTS.keywords,
        "w2_block_shape",
        "no_combine_keep_router_weight",
    )
)
# By all of a call but its tensors' values: a layer's settings, or None if they were declined.
_settings: dict[Hashable, Call | None] = {}


def fused_experts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run a call of SGLang's Triton runner on the faster kernel."""
    out = _try_ours(original, args, kwargs)
    return original(*args, **kwargs) if out is None else out


def _try_ours(original: Callable[..., Any], args: tuple[Any, ...], kwargs: Call) -> Any:
    """Return the layer's output, or None, with nothing written, if SGLang is to compute it."""
    defaults = _defaults(original)
    call = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    key = *map(_kind, call.values()), call["w2"].shape[0], SERVER.why_unsupported()
    if key not in _settings:
        try:
            _settings[key] = _settings_of(call, defaults)
        except UnsupportedError as error:
            decline(SERVER, formats.MXFP8 if _is_mx(call) else formats.FP8_BLOCK, error)
            _settings[key] = None
    if (settings := _settings[key]) is None:
        return None
    tensors = call["w1"], call["w2"], call["w1_scale"], call["w2_scale"]
    layer = MoeWeights(*tensors, a1_scale=call["a1_scale"], a2_scale=call["a2_scale"], **settings)
    batch = _batch(call)
    out = batch.x if call["inplace"] else torch.empty_like(batch.x)

    def kernel(weights: MoeWeights, batch: Batch) -> torch.Tensor:
        tensors = dict(zip(("hidden_states", "topk_weights", "topk_ids"), batch, strict=True))
        return original(**call | tensors | dict(w1=weights.w13, w2=weights.w2, inplace=False))

    baseline = _TRITON if layer.format.has_fallback else None
    # Ranks allocate symmetric memory together, and only one of them races.
    can_race = baseline and not (call["no_combine"] or compat.is_symmetric_memory_enabled())
    if not try_experts(SERVER, layer, batch, out, baseline, kernel if can_race else None):
        return None
    return out.unflatten(0, call["topk_ids"].shape) if call["no_combine"] else out


@functools.cache
def _defaults(function: Callable[..., Any]) -> Call:
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


def _kind(value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    return repr(value) if isinstance(value, (list, tuple)) else getattr(value, "dtype", type(value))


def _is_mx(call: Call) -> bool:
    """Return whether `mx_quant_info` has marked the weights as MX ones that were not repacked."""
    marked = getattr(call["w1_scale"], "dtype", None) == torch.float8_e8m0fnu
    return marked and tuple(call["block_shape"] or ()) == formats.MXFP8.block


def _settings_of(call: Call, defaults: Call) -> Call:
    """Turn a call into a layer's settings. An argument that we do not know must be at default."""
    for name, value in call.items():
        default = defaults.get(name, inspect.Parameter.empty)
        if name not in _HONOURED and not (type(value) is type(default) and value == default):
            shown = name if isinstance(value, torch.Tensor) else f"{name}={value!r}"
            raise UnsupportedValueError(f"kernel does not support {shown}")
    if reason := _why_unsupported(call):
        raise UnsupportedValueError(reason)
    block, down_block = call["block_shape"], call.get("w2_block_shape")
    if block and not _is_mx(call):
        parse_block_shape(block)  # Other MX weights have been repacked.
    static, factor = call["a1_scale"] is not None, call["routed_scaling_factor"]
    # Under expert parallelism the ids are local, and -1 for the routes that other ranks serve.
    spread = compat.get_parallel().moe_ep_size if call["filter_expert"] else 1
    return dict(
        format=parse_format(call["w2"], block, call["per_channel_quant"], static),
        activation=activation_of(call),
        weight_gate_up=call["apply_router_weight_on_input"],
        output_scale=None if call["no_combine"] or factor in (None, 1) else float(factor),
        down_block=refined_block(block, down_block),
        global_experts=len(call["w2"]) * spread if spread > 1 else None,
    )


def refined_block(block: Any, down_block: Any) -> Block | None:
    """Return the block of w2's scales, if that is not the block of w13's."""
    is_refined = down_block and tuple(down_block) != tuple(block)
    return parse_block_shape(down_block) if is_refined else None


def _why_unsupported(call: Call) -> str | None:
    if not call["use_fp8_w8a8"]:
        return "its weights are not FP8"
    if call.get("w2_block_shape") and not call["block_shape"]:
        return "kernel does not support scale blocks for w2 alone"
    if call["no_combine"] and call["inplace"]:
        return "no_combine cannot be in place"
    allocates = not (call["inplace"] or call["no_combine"])
    if allocates and compat.is_symmetric_memory_enabled():
        return "kernel does not allocate its output in symmetric memory"
    return SERVER.why_unsupported()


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


def spec_of(config: Any, format: WeightFormat) -> MoeSpec:
    """Return the layer that a runner's config describes."""
    activation = activation_of(vars(config) | {"gemm1_limit": config.gemm1_clamp_limit})
    sizes = config.top_k, config.hidden_size, config.intermediate_size_per_partition
    spread = config.num_experts if config.num_experts > config.num_local_experts else None
    return MoeSpec(config.num_local_experts, *sizes, format, spread, activation=activation)


def takes_fp8(layer: Any) -> bool:
    """Return whether a loaded FusedMoE on the Triton runner will be offered to our kernels."""
    if layer.w2_weight.dtype != torch.float8_e4m3fn or SERVER.why_unsupported():
        return False
    config = getattr(layer.quant_method, "quant_config", None)
    block = getattr(config, "weight_block_size", None)
    try:
        format = formats.fp8_blocks((block[0], block[1])) if block else formats.FP8_CHANNEL
        return SERVER.decide(spec_of(layer.moe_runner_config, format), _TRITON).takes
    except UnsupportedError:
        return False
