"""Puts our classes first in line where vLLM chooses a MoE or linear kernel."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.engines import source
from sm12x_plugin.engines.enable import NAME
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once

_REGISTRY = "vllm.platforms.interface:Platform.get_moe_backends"
_ORACLE = f"{compat.LAYERS}.fused_moe.oracle.fp8"
_DEEP_GEMM_SWITCHES = ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")


def experts_class(format: WeightFormat | None = None) -> Any:
    """Return our class of experts. Importing it imports vLLM's layers, and Triton."""
    from sm12x_plugin.engines.vllm.moe import Sm12xExperts, Sm12xWeightOnlyExperts

    return Sm12xWeightOnlyExperts if format and format.weight_only else Sm12xExperts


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
        ours = linear.class_for(config)
        possible_kernels = {
            platform: [ours, *kernels] for platform, kernels in possible_kernels.items()
        }
    return original(config, possible_kernels, *args, **kwargs)


_FIRST = "FP8 MoE layers are offered to the plugin's kernels first"
EXPERTS = Feature(
    compat.ENGINE,
    "FP8 experts",
    (
        Hook(_REGISTRY, ("cls",), _offer, _FIRST, lambda: source.has(_REGISTRY)),
        # Older releases have no registry, so the class goes by the name of the Triton backend,
        # which leaves weights as they were loaded.
        *(
            Hook(f"{_ORACLE}:{name}", keys, around, _FIRST, lambda: not source.has(_REGISTRY))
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
