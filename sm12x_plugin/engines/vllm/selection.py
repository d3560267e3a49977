"""Puts our classes first in line where vLLM chooses a MoE or linear kernel."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.engines.enable import NAME
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once

_ORACLE = f"{compat.LAYERS}.fused_moe.oracle.fp8"
_DEEP_GEMM_SWITCHES = ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")


def experts_class() -> Any:
    """Importing it imports vLLM's layers, and Triton."""
    from sm12x_plugin.engines.vllm.moe import Sm12xExperts

    return Sm12xExperts


def _offer(original: Callable[..., Any], cls: type) -> dict[str, Any]:
    """vLLM logs the reason when the class declines a layer."""
    return {NAME: experts_class(), **original(cls)}


def _promote_triton(
    original: Callable[..., Any],
    moe_config: Any,
    weight_key: Any,
    activation_key: Any,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    """Only for a layer that we take, or vLLM's Triton kernel would displace its first choice."""
    backends = original(moe_config, weight_key, activation_key, *args, **kwargs)
    if moe_config.moe_backend != "auto":
        return backends
    experts, envs = experts_class(), compat.envs
    # Layers in any other activation format have a parallel config that we decline.
    taken, reason = experts.is_supported_config(
        experts, moe_config, weight_key, activation_key, experts.activation_format()
    )
    explicit = [name for name in _DEEP_GEMM_SWITCHES if envs.is_set(name)]
    if taken and explicit and all(getattr(envs, name) for name in _DEEP_GEMM_SWITCHES):
        taken, reason = False, f"before vLLM 0.35, {explicit[0]}=1 overrides every other choice"
    if not taken:
        log_once(logging.WARNING, f"vLLM's own kernel runs this FP8 MoE layer: {reason}")
        return backends
    return sorted(backends, key=lambda backend: backend.name != "TRITON")


def _precede_triton_experts(original: Callable[..., Any], backend: Any) -> list[Any]:
    return [experts_class(), *original(backend)] if backend.name == "TRITON" else original(backend)


def _offer_linear(
    original: Callable[..., Any], config: Any, possible_kernels: Any, *args: Any, **kwargs: Any
) -> Any:
    """`register_linear_kernel` would put the class last, behind Marlin."""
    if (
        key := getattr(config, "activation_quant_key", None)
    ) is None or not key.scale.group_shape.is_per_group():
        return original(config, possible_kernels, *args, **kwargs)
    from sm12x_plugin.engines.vllm import linear

    if reason := linear.why_unsupported(config):
        log_once(logging.INFO, f"vLLM's own kernel runs this block-FP8 linear layer: {reason}")
    else:
        ours: Any = linear.Sm12xLinearKernel
        if linear.suits_deep_gemm(config):
            ours = linear.Sm12xDeepGemmLinearKernel
        possible_kernels = {
            platform: [ours, *kernels] for platform, kernels in possible_kernels.items()
        }
    return original(config, possible_kernels, *args, **kwargs)


_FIRST = "FP8 MoE layers are offered to the plugin's kernels first"
EXPERTS = Feature(
    compat.ENGINE,
    "FP8 experts",
    (
        Hook(
            "vllm.platforms.interface:Platform.get_moe_backends",
            ("cls",),
            _offer,
            _FIRST,
            releases=">=0.35",
        ),
        # Older releases have no registry, so the class goes by the name of the Triton backend,
        # which leaves weights as they were loaded.
        *(
            Hook(f"{_ORACLE}:{name}", keys, around, _FIRST, releases="<0.35", borrows_name=True)
            for name, keys, around in (
                (
                    "_get_priority_backends",
                    ("moe_config", "weight_key", "activation_key"),
                    _promote_triton,
                ),
                ("backend_to_kernel_cls", ("backend",), _precede_triton_experts),
            )
        ),
    ),
    needs=tuple(compat.EXPERTS),
    subclasses={f"{__package__}.moe:Sm12xExperts": "FusedMoEExpertsModular"},
)
LINEAR = Feature(
    compat.ENGINE,
    "block-FP8 linear layers",
    (
        Hook(
            f"{compat.LINEAR_KERNELS}:choose_scaled_mm_linear_kernel",
            ("config", "possible_kernels"),
            _offer_linear,
            "block-FP8 linear layers are offered to the plugin's kernels first",
        ),
    ),
    needs=tuple(compat.LINEAR),
    subclasses={
        f"{__package__}.linear:Sm12xLinearKernel": "Fp8BlockLinearKernel",
        f"{__package__}.linear:Sm12xDeepGemmLinearKernel": "DeepGemmFp8BlockLinearKernel",
    },
)


# Subclasses whose constructors leave our choice alone. Another's might undo half of it.
_HARMLESS = ("MarlinMxfp4MoEMethod", "INCMxfp4MoEMethod")


def _takes_mx(config: Any, format: WeightFormat, theirs: str, reason: str | None = None) -> bool:
    """vLLM's oracles take no outside backend for these formats, and most repack the weights.

    So our class goes by the name of one that does not: b12x's for MXFP4, and Triton's for MXFP8.
    """
    from sm12x_plugin.engines.vllm import layers, moe

    experts, level, index = moe.Sm12xExperts, logging.WARNING, layers.index_of(config)
    # Layers in any other activation format have a parallel config that we decline.
    keys = *layers.keys_of(format), experts.activation_format()
    if not (reason := experts.is_supported_config(experts, config, *keys)[1] or reason):
        spec = layers.spec_of(config, format)
        choice = layers.choose(spec, compat.ENGINE.baseline(theirs, "auto"), index)
        if choice.takes:
            level, reason = logging.ERROR, moe.plans.why_check_fails(spec, config.in_dtype, index)
        else:
            level, reason = logging.INFO, choice.why
    if reason and level == logging.ERROR and config.dp_size > 1:
        moe.plans.decline(format, reason)  # The other ranks may have passed, and would not follow.
    if reason:
        log_once(level, f"vLLM's own kernel runs this {format} MoE layer: {reason}")
    return reason is None


def _offer_mxfp4(
    owner: str, original: Callable[..., None], self: Any, moe: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, moe, *args, **kwargs)
    experts, backend = experts_class(), self.mxfp4_backend
    # NONE marks weights that only pass through, to be requantized.
    if backend.name == "NONE":
        return
    theirs = "CUTLASS" if getattr(self, "use_cutlass_mxfp4", False) else backend.name
    if _takes_mx(moe, formats.MXFP4, theirs, _why_not_method(self, owner)):
        self.mxfp4_backend, self.experts_cls = backend.B12X_MXFP4_MXFP8, experts
        self.use_cutlass_mxfp4 = False


def _why_not_method(method: Any, owner: str) -> str | None:
    import torch

    constructor = type(method).__init__.__qualname__
    if constructor.partition(".")[0] not in (owner, *_HARMLESS):
        return f"{constructor} has the last word on the kernel"
    declared = getattr(getattr(method, "activation_key", None), "dtype", None)
    if getattr(compat.envs, "VLLM_STRICT_QUANT_SCHEME", False) and declared != torch.float8_e4m3fn:
        return "VLLM_STRICT_QUANT_SCHEME is set, and the checkpoint has no FP8 activations"
    return None


def _offer_mxfp8(original: Callable[..., Any], backend: Any, config: Any) -> Any:
    """vLLM asks about its backends in turn, until one does not raise ValueError."""
    if compat.ENGINE.baseline(backend.name, "auto").native:
        original(backend, config)  # One that cannot run the layer is no baseline.
    if not _takes_mx(config, formats.MXFP8, backend.name):
        return original(backend, config)
    if backend.name != "TRITON_MXFP8":
        raise ValueError("sm12x takes this layer")
    return experts_class()


MXFP4 = Feature(
    compat.ENGINE,
    "MXFP4 experts",
    tuple(
        Hook(
            f"{compat.LAYERS}.quantization.{module}:{method}.__init__",
            ("self", "moe"),
            functools.partial(_offer_mxfp4, method),
            f"MXFP4 experts in {layout} layout are offered to the plugin's kernels",
            releases=releases,
            borrows_name=True,
        )
        # From 0.36 on, the other two methods are subclasses of the first.
        for layout, module, method, releases in (
            ("DeepSeek's", "mxfp4", "Mxfp4MoEMethod", ""),
            (
                "compressed-tensors'",
                "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_mxfp4",
                "CompressedTensorsW4A4Mxfp4MoEMethod",
                "<0.36",
            ),
            ("AutoRound's", "inc.schemes.inc_mxfp4_moe", "INCMxfp4MoEMethod", "<0.36"),
        )
    ),
    needs=tuple(compat.MXFP4),
    builds_on=EXPERTS,
)
MXFP8 = Feature(
    compat.ENGINE,
    "MXFP8 experts",
    (
        # The oracle's entry point is imported by name where it is used. This is looked up late.
        Hook(
            f"{compat.LAYERS}.fused_moe.oracle.mxfp8:_select_kernel_cls",
            ("backend", "config"),
            _offer_mxfp8,
            "MXFP8 experts are offered to the plugin's kernels",
            borrows_name=True,
        ),
    ),
    needs=tuple(compat.MXFP8),
    builds_on=EXPERTS,
)
