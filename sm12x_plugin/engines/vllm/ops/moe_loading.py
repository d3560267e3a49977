"""Offers vLLM's experts to our kernels as they load, whole or to be shared by batch size.

vLLM's oracles take no outside backend for microscaled formats, and most of their own repack the
weights. So our class goes by the name of one that does not: b12x's for MXFP4, Triton's for MXFP8
and Marlin's for NVFP4.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.autotune.experts import decline, try_experts
from sm12x_plugin.core.formats import MXFP4, MXFP8, NVFP4, WeightFormat
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.engines import nvfp4, trial
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import ENGINE, log_once
from sm12x_plugin.engines.vllm.enable import note_taken
from sm12x_plugin.engines.vllm.ops import moe as adapter
from sm12x_plugin.engines.vllm.ops.moe import Sm12xExperts, Sm12xWeightOnlyExperts
from sm12x_plugin.engines.vllm.server import SERVER, current_model, is_weight_only
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.scratch import scratch_bytes
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.arguments import UnsupportedError, UnsupportedValueError

_DEEP_GEMM = ENGINE.baseline("moe", "mxfp4", "deep_gemm")
_FLASHINFER = ENGINE.baseline("moe", "nvfp4", "flashinfer_cutlass")
_DEEP_GEMM_SWITCHES = "VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM"
# Subclasses whose constructors leave our choice alone. Another's might undo half of it.
_HARMLESS = "MarlinMxfp4MoEMethod", "INCMxfp4MoEMethod"
# The others change more of a layer than its weights, and vLLM never chooses them on sm_12x.
_NVFP4_BACKENDS = "FLASHINFER_CUTLASS", "VLLM_CUTLASS", "MARLIN", "HUMMING", "EMULATION"


def offer_fp8(original: Callable[..., Any], cls: type) -> dict[str, Any]:
    """Put our class first in vLLM's registry. vLLM logs the reason when it declines a layer."""
    return {NAME: Sm12xExperts, **original(cls)}


def promote_triton(
    original: Callable[..., Any],
    moe_config: Any,
    weight_key: Any,
    activation_key: Any,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    """Put the Triton backend, behind which our class stands, first for a layer that we take."""
    backends = original(moe_config, weight_key, activation_key, *args, **kwargs)
    if moe_config.moe_backend != "auto":
        return backends
    experts, envs = Sm12xExperts, compat.envs
    # Layers in any other activation format have a parallel config that we decline.
    taken, reason = experts.is_supported_config(
        experts, moe_config, weight_key, activation_key, experts.activation_format()
    )
    explicit = [name for name in _DEEP_GEMM_SWITCHES if envs.is_set(name)]
    if taken and explicit and all(getattr(envs, name) for name in _DEEP_GEMM_SWITCHES):
        taken, reason = False, f"before vLLM 0.35, {explicit[0]}=1 overrides every other choice"
    if not taken:
        SERVER.leave("this FP8 MoE layer", reason, logging.WARNING)
        return backends
    return sorted(backends, key=lambda backend: backend.name != "TRITON")


def precede_triton(original: Callable[..., Any], backend: Any) -> list[Any]:
    """Put our class before the Triton backend's own, in a release that has no registry."""
    return [Sm12xExperts, *original(backend)] if backend.name == "TRITON" else original(backend)


def offer_mxfp4(
    owner: str, original: Callable[..., None], self: Any, moe: Any, *args: Any, **kwargs: Any
) -> None:
    """Construct an MXFP4 method of the class `owner`, and then give it our class if we win."""
    original(self, moe, *args, **kwargs)
    config, backend = moe, self.mxfp4_backend
    keys = getattr(self, "activation_key", None), getattr(self.moe, "qat_activation_key", None)
    format = MXFP4._replace(weight_only=not any(keys) and is_weight_only("moe"))
    # NONE marks weights that only pass through, to be requantized.
    if backend.name == "NONE" or _is_declined(config, format, _why_not_method(self, owner)):
        return
    name = "CUTLASS" if getattr(self, "use_cutlass_mxfp4", False) else backend.name
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    padded = self.maybe_roundup_sizes(*sizes, config.in_dtype, config.moe_parallel_config)
    baseline = ENGINE.identify(name, "auto", padding=math.prod(padded) / math.prod(sizes))
    is_readable = (owner, name) == ("Mxfp4MoEMethod", "DEEPGEMM_MXFP4")
    if is_readable and _may_share(config) and not (baseline.wastes_memory or format.weight_only):
        self.shares_with_sm12x = _DEEP_GEMM
    elif _replaces(config, format, baseline):
        self.mxfp4_backend, self.experts_cls = backend.B12X_MXFP4_MXFP8, _class_for(format)
        self.use_cutlass_mxfp4 = False


def offer_mxfp8(original: Callable[..., Any], backend: Any, config: Any) -> Any:
    """Answer for one MXFP8 backend. vLLM asks about each, until one does not raise ValueError."""
    format = MXFP8._replace(weight_only=is_weight_only("moe"))
    baseline = ENGINE.identify(backend.name, "auto")
    if baseline.native:
        original(backend, config)  # One that cannot run the layer is no baseline.
    else:  # This may not be the backend that vLLM would end on.
        baseline = baseline._replace(name=None)
    if _is_declined(config, format) or not _replaces(config, format, baseline):
        return original(backend, config)
    if backend.name != "TRITON_MXFP8":
        raise ValueError("sm12x takes this layer")
    return Sm12xExperts


def process_nvfp4(original: Callable[..., None], self: Any, layer: Any) -> None:
    """Decide NVFP4 experts once they have loaded, as only then are their global scales known."""
    if getattr(self, "on_sm12x_kernels", False):  # A reload.
        nvfp4.keep_global_scales(layer)
    else:
        self.shares_with_sm12x = None
        self.on_sm12x_kernels = _takes_nvfp4(self, layer)
    if not self.on_sm12x_kernels:
        original(self, layer)
        return
    weights = nvfp4.weights_of(layer, NVFP4._replace(weight_only=self.use_a16), None, False)
    for name, weight in (("w13_weight", weights.w13), ("w2_weight", weights.w2)):
        if hasattr(layer, f"{name}_packed"):  # No parameter, or EPLB would move the bytes twice.
            setattr(layer, name, weight)
    self.nvfp4_backend, self.experts_cls = (
        type(self.nvfp4_backend).MARLIN,
        _class_for(weights.format),
    )
    self.moe_quant_config = compat.nvfp4_w4a16_moe_quant_config(
        weights.w13_global_scale, weights.w2_global_scale, weights.w13_scale, weights.w2_scale
    )
    kernel = self.experts_cls, self.nvfp4_backend, layer._expert_routing_tables()
    self.moe_kernel = compat.make_nvfp4_moe_kernel(self.moe_quant_config, self.moe, *kernel)
    self.moe_kernel.fused_experts.is_nvfp4 = True


def apply_shared(
    original: Callable[..., Any],
    self: Any,
    layer: Any,
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a batch on the faster kernel, if ours share this layer's weights with vLLM's."""
    if baseline := getattr(self, "shares_with_sm12x", None):
        batch = Batch(x.contiguous(), topk_weights.contiguous(), topk_ids.contiguous())
        if (out := _try_shared(original, self, layer, batch, baseline)) is not None:
            return out
    return original(self, layer, x, topk_weights, topk_ids, *args, **kwargs)


def weights_of(method: Any, layer: Any) -> MoeWeights:
    """Return the experts of a layer that our kernels have, or share. Raises UnsupportedError."""
    baseline = getattr(method, "shares_with_sm12x", None)
    experts = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
    if isinstance(experts, Sm12xExperts):
        weights = experts.weights_of(layer.w13_weight, layer.w2_weight)
    elif experts is None or baseline is None:
        raise UnsupportedValueError("the plugin's kernels do not read its experts")
    elif baseline is _DEEP_GEMM:
        values = layer.w13_weight.view(torch.uint8), layer.w2_weight.view(torch.uint8)
        weights = MoeWeights(*values, experts.w1_scale, experts.w2_scale, MXFP4)
    else:
        weights = nvfp4.weights_of(layer, NVFP4, baseline.layout, up_first=True)
    if layer.apply_router_weight_on_input:
        raise UnsupportedValueError("kernel does not support router weights on the input")
    return adapter.as_configured(weights, experts, layer.activation, layer.expert_map)


def _try_shared(
    original: Callable[..., Any], method: Any, layer: Any, batch: Batch, baseline: Baseline
) -> torch.Tensor | None:
    def kernel(_: MoeWeights, batch: Batch) -> torch.Tensor:
        return original(method, layer, *batch, None, None)

    try:
        weights = weights_of(method, layer)
    except UnsupportedError as error:
        decline(SERVER, MXFP4 if baseline is _DEEP_GEMM else NVFP4, error, baseline)
        return None
    largest_input = None if baseline is _DEEP_GEMM else method.largest_input
    # The two kernels share a workspace. We ask for every batch, so that vLLM's warm-up sizes it.
    size = scratch_bytes(weights.spec(batch.topk_ids.shape[1]), len(batch.x), batch.x.dtype)
    (scratch,) = compat.current_workspace_manager().get_simultaneous(((size,), torch.uint8))
    call = weights, batch, (out := torch.empty_like(batch.x)), baseline, kernel
    return out if try_experts(SERVER, *call, scratch, largest_input) else None


def _takes_nvfp4(method: Any, layer: Any) -> bool:
    """Return whether our kernels take the layer whole. If they share it, mark the method."""
    config, backend, reason = method.moe, method.nvfp4_backend.name, None
    format = NVFP4._replace(weight_only=method.use_a16)
    if backend not in _NVFP4_BACKENDS:
        reason = f"the plugin does not take NVFP4 experts from {backend}"
    elif nvfp4.global_scale(layer, "w13").dim() == 1:
        reason = "its weights come processed"
    if _is_declined(config, format, reason):
        return False
    nvfp4.keep_global_scales(layer)
    on_flashinfer, group = (
        backend == "FLASHINFER_CUTLASS",
        SERVER.agreed(adapter.index_of(config)).group,
    )
    # Under expert parallelism, one rank's experts may need us and another's not.
    own = nvfp4.why_needed(layer, adapter.spec_of(config, format), on_flashinfer)
    if needed := group.first("a look at NVFP4 experts", own):
        log_once(logging.INFO, f"the plugin runs these NVFP4 experts at every size: {needed}")
    elif on_flashinfer and _may_share(config):
        method.shares_with_sm12x = _FLASHINFER
        method.largest_input = nvfp4.experts_largest_input(layer)
        return False
    # vLLM's CUTLASS is no baseline, as FlashInfer's would come first given a compiler.
    has_baseline = not needed and backend != "VLLM_CUTLASS"
    return _replaces(config, format, ENGINE.identify(backend, "auto") if has_baseline else None)


def _replaces(config: Any, format: WeightFormat, baseline: Baseline | None) -> bool:
    """Race, decide and check a layer. Return whether our kernels take it whole."""
    spec, index = adapter.spec_of(config, format), adapter.index_of(config)
    if baseline:
        adapter.race_before_loading(config, spec, baseline)
    if not (decision := SERVER.decide(spec, baseline, index)).takes:
        SERVER.leave(f"this {format} MoE layer", decision.why)
        return False
    producer = model.producer if (model := current_model()) else ""
    if failure := trial.why_check_fails(ENGINE, spec, config.in_dtype, producer, index):
        SERVER.leave(f"this {format} MoE layer", failure, logging.ERROR)
        return False
    if baseline and baseline.wastes_memory:
        log_once(logging.INFO, f"{spec} stays unpadded: {decision.why}")
    note_taken(spec)
    return True


def _is_declined(config: Any, format: WeightFormat, other_reason: str | None = None) -> bool:
    """Return whether our class or the caller has a reason to leave a layer, and log it."""
    keys = *adapter.keys_of(format), Sm12xExperts.activation_format()
    supported, own = Sm12xExperts.is_supported_config(Sm12xExperts, config, *keys)
    if reason := other_reason if supported else own or "kernel does not support it":
        SERVER.leave(f"this {format} MoE layer", reason, logging.WARNING)
    return bool(reason)


def _may_share(config: Any) -> bool:
    """Return False if the user chose a kernel, or if ranks exchange tokens quantized for vLLM's."""
    options = SERVER.options()
    is_asked_for = config.moe_backend != "auto" or options is None or "moe" in options.prefer
    is_alone = config.dp_size == 1 and not config.moe_parallel_config.use_all2all_kernels
    return is_alone and not is_asked_for


def _class_for(format: WeightFormat) -> type:
    return Sm12xWeightOnlyExperts if format.weight_only else Sm12xExperts


def _why_not_method(method: Any, owner: str) -> str | None:
    constructor = type(method).__init__.__qualname__
    if constructor.partition(".")[0] not in (owner, *_HARMLESS):
        return f"{constructor} has the last word on the kernel"
    declared = getattr(getattr(method, "activation_key", None), "dtype", None)
    if getattr(compat.envs, "VLLM_STRICT_QUANT_SCHEME", False) and declared != torch.float8_e4m3fn:
        return "VLLM_STRICT_QUANT_SCHEME is set, and the checkpoint has no FP8 activations"
    return None
