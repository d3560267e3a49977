"""SGLang's `fused_experts_impl`, on our kernels."""

import functools
import inspect
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.core.layers import SILU_THEN_CLAMP, Activation, MoeSpec
from sm12x_plugin.engines import trial
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.sglang import card, compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.moe.validate import parse_activation, parse_format
from sm12x_plugin.runtime.arguments import (
    UnsupportedError,
    UnsupportedValueError,
    parse_block_shape,
)

Call = dict[str, Any]

plans = CheckedPlans(card.chooser, Names("the plugin's kernels", "SGLang's Triton kernel"))
_TRITON = compat.ENGINE.sharing("triton")
# By all of a call but its tensors' values: a layer's settings, or None if they were declined.
_settings: dict[Hashable, Call | None] = {}


def try_fused_experts(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: Call, honoured: frozenset[str]
) -> torch.Tensor | None:
    """The layer's output, or None, with nothing written, if SGLang's kernel is to compute it."""
    defaults = _defaults(original)
    call = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    key = *map(_kind, call.values()), call["w2"].shape[0], card.why_unsupported()
    if key not in _settings:
        try:
            _settings[key] = _settings_of(call, defaults, honoured)
        except UnsupportedError as error:
            plans.decline(formats.MXFP8 if _is_mx(call) else formats.FP8_BLOCK, error)
            _settings[key] = None
    if (settings := _settings[key]) is None:
        return None
    tensors = call["w1"], call["w2"], call["w1_scale"], call["w2_scale"]
    layer = MoeWeights(*tensors, a1_scale=call["a1_scale"], a2_scale=call["a2_scale"], **settings)
    batch = _batch(call)
    out = batch.x if call["inplace"] else torch.empty_like(batch.x)

    def stock(weights: MoeWeights, batch: Batch) -> torch.Tensor:
        tensors = dict(zip(("hidden_states", "topk_weights", "topk_ids"), batch, strict=True))
        return original(**call | tensors | dict(w1=weights.w13, w2=weights.w2, inplace=False))

    baseline = _TRITON if layer.format.has_fallback else None
    # Ranks allocate symmetric memory together, and only one of them races.
    can_race = baseline and not (call["no_combine"] or compat.is_symmetric_memory_enabled())
    if not plans.try_moe(layer, batch, out, baseline, rival=stock if can_race else None):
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
    """As `quant_info` marks the layers that SGLang was kept from repacking."""
    marked = getattr(call["w1_scale"], "dtype", None) == torch.float8_e8m0fnu
    return marked and tuple(call["block_shape"] or ()) == formats.MXFP8.block


def _settings_of(call: Call, defaults: Call, honoured: frozenset[str]) -> Call:
    """An argument that we do not know, such as a later SGLang's, has to be at its default."""
    for name, value in call.items():
        default = defaults.get(name, inspect.Parameter.empty)
        if name not in honoured and not (type(value) is type(default) and value == default):
            shown = name if isinstance(value, torch.Tensor) else f"{name}={value!r}"
            raise UnsupportedValueError(f"kernel does not support {shown}")
    if reason := _why_unsupported(call):
        raise UnsupportedValueError(reason)
    block, down_block = call["block_shape"], call.get("w2_block_shape")
    if block and not _is_mx(call):
        parse_block_shape(block)  # Other MX weights have been repacked.
    static, factor = call["a1_scale"] is not None, call["routed_scaling_factor"]
    is_refined = down_block and tuple(down_block) != tuple(block)
    # Under expert parallelism the ids are local, and -1 for the routes that other ranks serve.
    spread = compat.get_parallel().moe_ep_size if call["filter_expert"] else 1
    return dict(
        format=parse_format(call["w2"], block, call["per_channel_quant"], static),
        activation=activation_of(call),
        weight_gate_up=call["apply_router_weight_on_input"],
        output_scale=None if call["no_combine"] or factor in (None, 1) else float(factor),
        down_block=parse_block_shape(down_block) if is_refined else None,
        global_experts=len(call["w2"]) * spread if spread > 1 else None,
    )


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
    return card.why_unsupported()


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
    """From a runner's config."""
    activation = activation_of(vars(config) | {"gemm1_limit": config.gemm1_clamp_limit})
    sizes = config.top_k, config.hidden_size, config.intermediate_size_per_partition
    spread = config.num_experts if config.num_experts > config.num_local_experts else None
    return MoeSpec(config.num_local_experts, *sizes, format, spread, activation=activation)


def takes_fp8(layer: Any) -> bool:
    """Return whether a loaded FusedMoE on the Triton runner will be offered to our kernels."""
    if layer.w2_weight.dtype != torch.float8_e4m3fn or card.why_unsupported():
        return False
    config = getattr(layer.quant_method, "quant_config", None)
    block = getattr(config, "weight_block_size", None)
    try:
        format = formats.fp8_blocks((block[0], block[1])) if block else formats.FP8_CHANNEL
        return card.choose(spec_of(layer.moe_runner_config, format), _TRITON).takes
    except UnsupportedError:
        return False


def takes_mx(layer: Any, format: WeightFormat) -> bool:
    """For a FusedMoE that has its config, and no weights yet. Raises if its self-check fails."""
    config = layer.moe_runner_config
    try:
        spec = spec_of(config, format)
        choice = card.choose(spec, None)
        reason = _why_no_mx(config) if choice.takes else choice.why
    except UnsupportedError as error:
        reason = str(error)
    if reason:
        log_once(logging.INFO, f"SGLang's own kernel runs this MX MoE layer: {reason}")
    elif failure := why_check_fails(plans, spec, config, "native"):
        plans.decline(format, failure)  # SGLang's Triton runner has no kernel for them.
    return reason is None


def why_check_fails(plans: CheckedPlans, spec: MoeSpec, config: Any, producer: str) -> str | None:
    """Check experts that our kernels are about to take whole, from this producer's loader."""
    try_loader = functools.partial(
        trial.why_fails, compat.ENGINE, card.chooser, spec, producer, None
    )
    return plans.why_check_fails(spec, config.params_dtype, None, try_loader)


def _why_no_mx(config: Any) -> str | None:
    if (runner := compat.get_moe_runner_backend().value) not in ("auto", "triton"):
        return f"the plugin serves only the Triton runner, not {runner}"
    return why_not_in_place(config)


def why_not_in_place(config: Any) -> str | None:
    """What keeps our kernels from standing in for any runner."""
    if not compat.get_moe_a2a_backend().is_none():
        return "kernel does not support an all-to-all backend"
    if compat.is_symmetric_memory_enabled():
        return "kernel does not allocate its output in symmetric memory"
    if compat.get_lora().enable_lora:
        return "kernel does not support LoRA"
    if not config.is_gated:
        return "kernel does not support an activation without a gate"
    return card.why_unsupported()


def quant_info(
    w13: torch.Tensor, w2: torch.Tensor, w13_scale: torch.Tensor, w2_scale: torch.Tensor
) -> Any:
    """For the Triton runner. Scales of this dtype mark weights that were not repacked."""
    if w13.dtype == torch.int8:
        w13, w2 = w13.view(torch.uint8), w2.view(torch.uint8)
    return compat.TritonMoeQuantInfo(
        w13_weight=w13,
        w2_weight=w2,
        use_fp8_w8a8=True,
        w13_scale=w13_scale.view(torch.float8_e8m0fnu),
        w2_scale=w2_scale.view(torch.float8_e8m0fnu),
        block_shape=list(formats.MXFP8.block or ()),
    )
