"""Keeps vLLM from kernels that the card cannot run, or that cannot take a model's routing."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core import source
from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.core.packages import package_folder
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.vllm import card, compat
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.policy import gates

_BMM_PARAMETERS = ("A", "B", "A_scale", "B_scale", "dtype", "out", "backend")

KERNELS = {
    "FlashInferTrtllmNvFp4LinearKernel": gates.TRTLLM_FP4_GEMM,
    "FlashInferCudnnNvFp4LinearKernel": gates.CUDNN_FP4_GEMM,
    "FbgemmNvFp4LinearKernel": gates.FBGEMM_FP4_GEMM,
    "FlashInferMxFp4LinearKernel": gates.CUTE_DSL_MXFP4_GEMM,
    # vLLM checks these two itself. They are here for the message when one is forced.
    "FlashInferCutlassNvFp4LinearKernel": gates.CUTLASS_FP4_GEMM,
    "FlashInferB12xNvFp4LinearKernel": gates.B12X_FP4_GEMM,
}


def _narrow(
    name: str, original: Callable[..., Any], cls: type, compute_capability: int | None = None
) -> tuple[bool, str | None]:
    supported, reason = original(cls, compute_capability)
    if not supported:
        return supported, reason
    asked = divmod(compute_capability, 10) if compute_capability else card.own_capability()
    if refusal := KERNELS[name].refusal(name, asked):
        log_once(logging.INFO, f"gate: {refusal}")
        return False, refusal
    return supported, reason


def _gate(module: str, name: str, reason: str, has_fault: Callable[[str], bool]) -> Feature:
    kernel = f"{compat.LINEAR_KERNELS}.{module}:{name}"
    hook = Hook(
        f"{kernel}.is_supported",
        ("cls", "compute_capability"),
        functools.partial(_narrow, name),
        reason,
        # A kernel that is not where it was may well have taken its fault along.
        lambda: source.definition(f"{kernel}.is_supported") is None or has_fault(kernel),
    )
    return Feature(compat.ENGINE, f"the gate on {name}", (hook,))


def _checks_no_capability(kernel: str) -> bool:
    return not source.mentions(f"{kernel}.is_supported", "device_capability")


def _sends_sm12x_to_cute_dsl(kernel: str) -> bool:
    from_sm100_on = source.mentions(f"{kernel}.is_supported", "has_device_capability(100)")
    return from_sm100_on and source.mentions(kernel, "backend='cute-dsl'")


def _refuse_forced(original: Callable[..., Any], backend: str, kernels: list[type]) -> list[type]:
    """Refuse a backend that the card cannot run. vLLM's own error names no card and no remedy."""
    forced = original(backend, kernels)
    if not forced or any(k.__name__ not in KERNELS for k in forced):
        return forced
    capability = card.own_capability()
    refusals = [KERNELS[k.__name__].refusal(k.__name__, capability) for k in forced]
    if not all(refusals):
        return forced
    raise ValueError(
        f"sm12x: the linear backend {backend} does not work on {card.own_name()}. {refusals[0]}. "
        "Use --linear-backend auto, or --linear-backend marlin for weight-only kernels."
    )


def _keep_on_cutlass(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keep FlashInfer's FP8 GEMM on CUTLASS. Fused and compiled calls arrive here too."""
    import torch

    call = dict(zip(_BMM_PARAMETERS, args, strict=False), **kwargs)
    if call.get("backend") != "auto":
        return original(*args, **kwargs)
    # CUTLASS takes neither e5m2 nor a bias.
    fits = call["A"].dtype == call["B"].dtype == torch.float8_e4m3fn and call.get("bias") is None
    if not (fits and is_sm12x(card.own_capability(call["A"].device.index))):
        return original(*args, **kwargs)
    log_once(logging.INFO, "gate: FlashInfer's FP8 GEMM stays on CUTLASS, away from cuBLASLt")
    return original(**call | {"backend": "cutlass"})


def _lets_flashinfer_choose() -> bool:
    if package_folder("flashinfer") is None:
        return False
    caller = "vllm.utils.flashinfer:flashinfer_scaled_fp8_mm"
    steers_sm12x = source.mentions(caller, "is_device_capability_family(120)")
    return source.definition(caller) is None or (
        source.mentions(caller, "'auto'") and not steers_sm12x
    )


def _whole_blocks_only(original: Callable[..., Any], cls: type, config: Any) -> Any:
    refusal = gates.cutlass_block_fp8_refusal(config.weight_shape, card.own_capability())
    return (False, refusal) if refusal else original(cls, config)


_UNCHECKED = "{} NVFP4 GEMM is accepted on every card"
_CUTLASS = f"{compat.LINEAR_KERNELS}.scaled_mm.cutlass:CutlassFp8BlockScaledMMKernel.can_implement"

NVFP4 = tuple(
    _gate(f"nvfp4.{module}", name, _UNCHECKED.format(whose), _checks_no_capability)
    for module, name, whose in (
        ("flashinfer", "FlashInferTrtllmNvFp4LinearKernel", "TensorRT-LLM's"),
        ("flashinfer", "FlashInferCudnnNvFp4LinearKernel", "cuDNN's"),
        ("fbgemm", "FbgemmNvFp4LinearKernel", "FBGEMM's"),
    )
)
MXFP4 = _gate(
    "mxfp4.flashinfer",
    "FlashInferMxFp4LinearKernel",
    "FlashInfer's MXFP4 GEMM is picked on sm_12x, where FlashInfer rejects the call",
    _sends_sm12x_to_cute_dsl,
)
_FORCED = Hook(
    f"{compat.LINEAR_KERNELS}:_filter_kernels_by_backend",
    ("backend", "kernels"),
    _refuse_forced,
    "a --linear-backend that the card cannot run is refused, naming one that it can",
)
_SHAPES = Hook(
    _CUTLASS,
    ("cls", "config"),
    _whole_blocks_only,
    "CUTLASS is picked for block-FP8 shapes that it rejects on sm_12x",
    lambda: source.has(_CUTLASS),
)
_CUBLAS = Hook(
    # The name that vLLM imports. The function reads its own attributes under its first name.
    "flashinfer:bmm_fp8",
    _BMM_PARAMETERS,
    _keep_on_cutlass,
    "FlashInfer may tune its FP8 GEMM onto cuBLASLt, which has failed on sm_120",
    _lets_flashinfer_choose,
)
# An expert with this logit scores zero, and with this bias it comes after every real one.
_NEVER = -1e4
_B12X = f"{compat.LAYERS}.fused_moe.experts.flashinfer_b12x_moe:FlashInferB12xExperts.apply"


def built_for(experts: int) -> int:
    """Return the least count of experts, from this one on, for which the router is built."""
    return 1 << (experts - 1).bit_length() if experts <= 128 else -(-experts // 64) * 64


def _pad_experts(
    original: Callable[..., Any], weights: Any, ids: Any, rows: Any, logits: Any, *a: Any, **k: Any
) -> Any:
    if not (missing := built_for(logits.shape[-1]) - logits.shape[-1]):
        return original(weights, ids, rows, logits, *a, **k)
    from torch.nn.functional import pad

    call = inspect.signature(original).bind(weights, ids, rows, logits, *a, **k).arguments
    for name in ("gating_output", "e_score_correction_bias", "bias_vl"):
        if call.get(name) is not None:
            call[name] = pad(call[name], (0, missing), value=_NEVER)
    return original(**call)


def _mask_padding(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Send each route to nowhere to a real expert instead, with a weight of zero."""
    import torch

    call = inspect.signature(original).bind(*args, **kwargs).arguments
    ids = call["topk_ids"]
    is_padding, slots = ids < 0, torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device)
    call["topk_ids"] = torch.where(is_padding, slots, ids)
    call["topk_weights"] = call["topk_weights"].masked_fill(is_padding, 0)
    return original(**call)


_COUNTS = Hook(
    "vllm._custom_ops:topk_hash_softplus_sqrt",
    ("topk_weights", "topk_indices", "token_expert_indices", "gating_output"),
    _pad_experts,
    "DeepSeek-V4's router rejects the expert counts of pruned checkpoints",
    keywords=("e_score_correction_bias",),
)
_PADDING = Hook(
    _B12X,
    ("self",),
    _mask_padding,
    "FlashInfer's b12x experts write out of bounds on the ids of padding rows",
    keywords=("topk_weights", "topk_ids"),
)
CUBLAS = Feature(compat.ENGINE, "the gate on cuBLASLt", (_CUBLAS,))
FEATURES = (
    *NVFP4,
    MXFP4,
    Feature(compat.ENGINE, "the gate on --linear-backend", (_FORCED,)),
    Feature(compat.ENGINE, "the gate on CUTLASS's shapes", (_SHAPES,), ("Fp8LinearLayerConfig",)),
    CUBLAS,
    Feature(compat.ENGINE, "the gate on the router's expert counts", (_COUNTS,)),
    Feature(compat.ENGINE, "the gate on b12x's padding rows", (_PADDING,)),
)
