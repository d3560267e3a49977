"""Offers SGLang's microscaled experts to our kernels as they load.

MX experts that are ours alone reach them through the Triton runner. Any other layer keeps its
runner, which the rest of SGLang goes by, and our kernels give that runner's result.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sm12x_plugin.autotune.bind import CannotRunError
from sm12x_plugin.autotune.experts import try_experts
from sm12x_plugin.core import toolkit
from sm12x_plugin.core.formats import MXFP4, MXFP8, NVFP4, Layout, WeightFormat
from sm12x_plugin.engines import nvfp4
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import ENGINE, log_once
from sm12x_plugin.engines.sglang.hooks import NVFP4_METHODS
from sm12x_plugin.engines.sglang.ops.moe import refined_block, spec_of, takes_fp8
from sm12x_plugin.engines.sglang.server import SERVER
from sm12x_plugin.engines.trial import why_check_fails
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe.validate import parse_format
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.arguments import UnsupportedError, UnsupportedValueError
from sm12x_plugin.runtime.dtypes import view_scales

_FLASHINFER = ENGINE.baseline("moe", "nvfp4", "flashinfer_cutlass")
_MARLIN = ENGINE.baseline("moe", "nvfp4", "marlin")
_FLASHINFER_MXFP4 = ENGINE.baseline("moe", "mxfp4", "flashinfer_mxfp4")
_NVFP4_LAYER = "this NVFP4 MoE layer"


class Served(NamedTuple):
    """How a layer that keeps its runner runs on our kernels."""

    # The fields of MoeWeights that hold no weights.
    settings: dict[str, Any]
    # The kernel with which ours share the layer, if they do.
    baseline: Baseline | None = None
    largest_input: float | None = None


def offer_mx(original: Callable[..., Any], self: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Decide MX experts before their weights are created. Raises if their self-check fails."""
    runner = compat.get_moe_runner_backend().value
    if not _holds_mx(self) or kwargs.get("with_bias") or runner == _FLASHINFER_MXFP4.backend:
        return original(self, layer, *args, **kwargs)
    config = layer.moe_runner_config
    try:
        spec = spec_of(config, MXFP4 if self.is_fp4_expert else MXFP8)
        reason = (
            _why_not_in_place(config) if (decision := SERVER.decide(spec)).takes else decision.why
        )
        if decision.takes and runner not in ("auto", "triton"):
            reason = f"the plugin serves only the Triton runner, not {runner}"
    except UnsupportedError as error:
        reason = str(error)
    self.on_sm12x_kernels = reason is None
    if reason:
        SERVER.leave("this MX MoE layer", reason)
    elif failure := why_check_fails(ENGINE, spec, config.params_dtype, "native"):
        raise CannotRunError(failure, "moe")  # SGLang's Triton runner has no kernel for them.
    elif self.is_fp4_expert:
        # SGLang's own choice is float32, which would add a sixth to the layer's memory.
        kwargs["fp4_scale_dtype"] = torch.float8_e8m0fnu
    return original(self, layer, *args, **kwargs)


def process_mx(original: Callable[..., Any], self: Any, layer: Any) -> None:
    """Keep SGLang from repacking MX experts that our kernels have taken."""
    if not getattr(self, "on_sm12x_kernels", False):
        original(self, layer)


def mx_quant_info(original: Callable[..., Any], self: Any, layer: Any) -> Any:
    """Describe MX experts to the Triton runner. UE8M0 scales mark them as not repacked."""
    if not getattr(self, "on_sm12x_kernels", False):
        return original(self, layer)
    dtype = torch.uint8 if self.is_fp4_expert else layer.w2_weight.dtype
    return compat.TritonMoeQuantInfo(
        w13_weight=layer.w13_weight.view(dtype),
        w2_weight=layer.w2_weight.view(dtype),
        use_fp8_w8a8=True,
        w13_scale=layer.w13_weight_scale_inv.view(torch.float8_e8m0fnu),
        w2_scale=layer.w2_weight_scale_inv.view(torch.float8_e8m0fnu),
        block_shape=list(MXFP8.block or ()),
    )


def process_mxfp4(original: Callable[..., None], self: Any, layer: Any) -> None:
    """Share MXFP4 experts with FlashInfer if we can, and leave the result in `self.sm12x`."""
    self.sm12x = None
    try:
        spec = spec_of(layer.moe_runner_config, MXFP4)
        decision = SERVER.decide(spec)
        reason = _why_not_mxfp4(self, layer.moe_runner_config) if decision.takes else decision.why
    except UnsupportedError as error:
        reason = str(error)
    if reason:
        SERVER.leave("this MXFP4 MoE layer", reason)
    else:
        expert_map = _expert_map(layer, spec)
        settings = dict(format=MXFP4, activation=spec.activation, expert_map=expert_map)
        self.sm12x = Served(settings, _FLASHINFER_MXFP4)
    original(self, layer)


def process_nvfp4(original: Callable[..., None], self: Any, layer: Any) -> None:
    """Decide NVFP4 experts once they have loaded, and leave the result in `self.sm12x`."""
    served = getattr(self, "sm12x", None)
    if served and not served.baseline:  # A reload.
        nvfp4.keep_global_scales(layer)
    else:
        self.sm12x = served = _decide_nvfp4(self, layer)
    if served is None or served.baseline:
        original(self, layer)
    else:  # ModelOpt's method has made room for a second copy of the scales.
        layer.w13_blockscale_swizzled = layer.w2_blockscale_swizzled = None


def apply_served(original: Callable[..., Any], self: Any, layer: Any, dispatch_output: Any) -> Any:
    """Run a batch of experts that have kept their runner on the faster kernel."""
    routing = dispatch_output.topk_output
    # Some runners are handed logits, and choose the experts themselves.
    if (served := getattr(self, "sm12x", None)) is None or not hasattr(routing, "topk_ids"):
        return original(self, layer, dispatch_output)

    def kernel(_: MoeWeights, batch: Batch) -> torch.Tensor:
        routing = compat.StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
        dispatched = compat.StandardDispatchOutput(batch.x, None, routing)
        return original(self, layer, dispatched).hidden_states

    _, baseline, largest_input = served
    tensors = dispatch_output.hidden_states, routing.topk_weights, routing.topk_ids
    batch = Batch(*(tensor.contiguous() for tensor in tensors))
    call = _served_weights(self, layer), batch, (out := torch.empty_like(batch.x))
    if try_experts(SERVER, *call, baseline, kernel if baseline else None, None, largest_input):
        return compat.StandardCombineInput(hidden_states=out)
    return original(self, layer, dispatch_output)


def method_of(layer: Any) -> Any:
    """Return the object that runs a layer. For compressed-tensors, that is its scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def weights_of(layer: Any) -> MoeWeights:
    """Return the experts of a layer that is ours, for ids of all ranks. Raises UnsupportedError."""
    method, config = method_of(layer), layer.moe_runner_config
    if getattr(method, "sm12x", None):
        weights = _served_weights(method, layer)
    elif isinstance(method, compat.Fp8MoEMethod) and _is_ours_on_triton(method, layer):
        info = method.get_triton_quant_info(layer)
        format = parse_format(info.w2_weight, info.block_shape, per_token=False, static=False)
        tensors = info.w13_weight, info.w2_weight, info.w13_scale, info.w2_scale
        weights = MoeWeights(
            *tensors,
            format,
            activation=spec_of(config, format).activation,
            down_block=refined_block(info.block_shape, info.w2_block_shape),
        )
    else:
        raise UnsupportedValueError("the plugin's kernels do not run its experts")
    if reason := _why_not_summed(config) or _why_not_in_place(config):
        raise UnsupportedValueError(reason)
    if not hasattr(layer, "sm12x_expert_map"):
        layer.sm12x_expert_map = _expert_map(layer, spec_of(config, weights.format))
    return dataclasses.replace(weights, expert_map=layer.sm12x_expert_map, global_experts=None)


def _is_ours_on_triton(method: Any, layer: Any) -> bool:
    if _holds_mx(method):
        return getattr(method, "on_sm12x_kernels", False)
    return layer.moe_runner_config.runner_backend.is_triton() and takes_fp8(layer)


def _served_weights(method: Any, layer: Any) -> MoeWeights:
    settings, baseline, _ = method.sm12x
    up_first = getattr(method, "load_up_proj_weight_first", False)
    read = nvfp4.weights_of if settings["format"].is_nvfp4 else _mx_weights_of
    weights = read(layer, settings["format"], baseline and baseline.layout, up_first)
    return dataclasses.replace(weights, **settings)


def _decide_nvfp4(method: Any, layer: Any) -> Served | None:
    """Return how our kernels run a layer that is still as it was loaded, or None."""
    config, runner = layer.moe_runner_config, getattr(method, "runner", None)
    backend = runner.runner_backend.value if runner else "an all-to-all backend"
    format = NVFP4._replace(weight_only=_is_weight_only(method))
    try:
        decision = SERVER.decide(spec := spec_of(config, format))
        reason = _why_not_nvfp4(method, layer, backend) if decision.takes else decision.why
    except UnsupportedError as error:
        reason = str(error)
    if reason:
        SERVER.leave(_NVFP4_LAYER, reason)
        return None
    is_marlin = backend == "marlin"
    settings: dict[str, Any] = dict(format=format, activation=spec.activation)
    # Marlin's runner gets local ids and applies the factor. FlashInfer's does neither.
    if is_marlin:
        factor = config.routed_scaling_factor
        settings |= dict(output_scale=factor, global_experts=spec.global_experts)
    else:
        settings["expert_map"] = _expert_map(layer, spec)

    nvfp4.keep_global_scales(layer)
    baseline, own = None, nvfp4.why_needed(layer, spec, on_flashinfer=not is_marlin)
    if not (own or is_marlin or toolkit.has_nvcc()):
        own = "FlashInfer has no nvcc to build with"
    # Under expert parallelism, one rank's experts may need us and another's not.
    if needed := SERVER.agreed().group.first("a look at NVFP4 experts", own):
        log_once(logging.INFO, f"the plugin runs these NVFP4 experts at every size: {needed}")
    elif is_marlin:
        SERVER.race_before_loading(spec, baseline := _MARLIN, None)
    elif "moe" not in SERVER.options().prefer:
        return Served(settings, _FLASHINFER, nvfp4.experts_largest_input(layer))
    producer = "modelopt" if hasattr(layer, "w13_weight_scale_2") else "compressed-tensors"
    if not (decision := SERVER.decide(spec, baseline)).takes:
        SERVER.leave(_NVFP4_LAYER, decision.why)
    elif failure := why_check_fails(ENGINE, spec, config.params_dtype, producer):
        SERVER.leave(_NVFP4_LAYER, failure, logging.ERROR)
    else:
        return Served(settings)
    return None


def _expert_map(layer: Any, spec: MoeSpec) -> torch.Tensor | None:
    """Return each expert's place on this rank, for a runner that gets the ids of all ranks."""
    if not spec.global_experts:
        return None
    local = torch.arange(spec.global_experts, device=next(layer.parameters()).device)
    local -= layer.moe_ep_rank * spec.experts
    return local.where((local >= 0) & (local < spec.experts), -1).int()


def _mx_weights_of(
    layer: Any, format: WeightFormat, layout: Layout | None, up_first: bool
) -> MoeWeights:
    w13, w2 = (weight.data.view(torch.uint8) for weight in (layer.w13_weight, layer.w2_weight))
    w13_scale = view_scales(layout, format, w13, layer.w13_weight_scale_inv.data)
    w2_scale = view_scales(layout, format, w2, layer.w2_weight_scale_inv.data)
    return MoeWeights(w13, w2, w13_scale, w2_scale, format, up_first=up_first)


def _holds_mx(method: Any) -> bool:
    """Return whether the experts load in an MX format, and are not to be converted."""
    if method.is_fp4_expert:
        return not method.dequant_fp4_to_fp8
    stored = method.use_mxfp8 and method.quant_config.is_checkpoint_fp8_serialized
    return stored and not method.convert_mxfp8_to_block


def _is_weight_only(method: Any) -> bool:
    is_w4a16 = getattr(getattr(method, "quant_config", None), "is_w4a16", False)
    return is_w4a16 or not getattr(method, "has_input_global_scale", True)


def _why_not_mxfp4(method: Any, config: Any) -> str | None:
    if compat.get_server_args().moe_runner_backend != "auto":
        return "its runner was asked for"
    if not method._use_mxfp8_act_scaling:
        return "kernel reads FlashInfer's layout only as it is on sm_12x"
    if config.gemm1_alpha is not None or config.gemm1_clamp_limit is not None:
        return "kernel does not support FlashInfer's reading of alpha and of a limit after SiLU"
    return _why_not_summed(config) or _why_not_in_place(config)


def _why_not_summed(config: Any) -> str | None:
    if config.apply_router_weight_on_input or config.no_combine:
        return "kernel takes router weights only on the experts' summed outputs"
    return None


def _why_not_nvfp4(method: Any, layer: Any, backend: str) -> str | None:
    config, kind = layer.moe_runner_config, type(method).__name__
    if not any(target.endswith(f":{kind}") for target in NVFP4_METHODS):
        return f"{kind} lays the weights out itself"
    if backend not in ("flashinfer_cutlass", "marlin"):
        return f"the plugin does not take NVFP4 experts from {backend}"
    if backend == "marlin" and compat.get_moe_runner_backend().value == backend:
        return "its Marlin runner was asked for"
    if getattr(layer, "inference_moe_w13_interleaved", False):
        return "kernel does not support interleaved gate and up rows"
    # The runners disagree on what a limit without alpha means.
    beta = None if config.gemm1_alpha is None else 1
    has_other_beta = getattr(config, "gemm1_beta", None) not in (None, beta)
    if has_other_beta or (config.gemm1_clamp_limit and not beta):
        return "kernel does not support this mix of limit, alpha and beta"
    if compat.should_use_flashinfer_cutlass_moe_fp4_allgather():
        return "the ranks send each other tokens that are already in four bits"
    return _why_not_summed(config) or _why_not_in_place(config)


def _why_not_in_place(config: Any) -> str | None:
    """Return what keeps our kernels from standing in for any runner, or None."""
    if not compat.get_moe_a2a_backend().is_none():
        return "kernel does not support an all-to-all backend"
    if compat.is_symmetric_memory_enabled():
        return "kernel does not allocate its output in symmetric memory"
    if compat.get_lora().enable_lora:
        return "kernel does not support LoRA"
    if not config.is_gated:
        return "kernel does not support an activation without a gate"
    return SERVER.why_unsupported()
