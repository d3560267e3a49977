"""Puts our classes first in line where vLLM chooses an FP8 MoE or linear kernel."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines import source
from sm12x_plugin.engines.flag import NAME
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.vllm.log import log_once
from sm12x_plugin.engines.vllm.switch import current_options

_ORACLE = "vllm.model_executor.layers.fused_moe.oracle.fp8"
_PLATFORMS = ("cuda:CudaPlatformBase", "interface:Platform")
_DEEP_GEMM_SWITCHES = ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")


def hooks() -> tuple[Hook, ...]:
    reason = "FP8 MoE layers are offered to the plugin's kernels first"
    for platform in _PLATFORMS:
        if source.definition(target := f"vllm.platforms.{platform}.get_moe_backends"):
            return (Hook(target, ("cls",), _offer, reason),)
    # Before 0.35 there is no registry, so the class goes by the name of the Triton backend,
    # which leaves weights as they were loaded.
    keys = ("moe_config", "weight_key", "activation_key")
    return (
        Hook(f"{_ORACLE}:_get_priority_backends", keys, _promote_triton, reason),
        Hook(f"{_ORACLE}:backend_to_kernel_cls", ("backend",), _precede_triton_experts, reason),
    )


def experts_class() -> Any:
    """Our class, or None if the plugin is off or vLLM's contract for it has changed."""
    if current_options() is None:
        return None
    try:
        from sm12x_plugin.engines.vllm.experts import Sm12xExperts

        problem = _contract_problem(Sm12xExperts)
    except (ImportError, AttributeError) as error:
        problem = str(error)
    if problem is None:
        return Sm12xExperts
    message = f"this vLLM version is not supported; vLLM's own MoE kernels will run: {problem}"
    log_once(logging.WARNING, message)
    return None


def _contract_problem(experts: Any) -> str | None:
    if inspect.isabstract(experts):
        return f"experts must now define {', '.join(sorted(experts.__abstractmethods__))}"
    for name in ("apply", "workspace_shapes", "is_supported_config"):
        ours, theirs = (
            list(inspect.signature(getattr(owner, name)).parameters)
            for owner in (experts, experts.__base__)
        )
        if ours != theirs:
            return f"the experts' {name} now takes ({', '.join(theirs)})"
    return None


def _offer(original: Callable[..., Any], cls: type) -> dict[str, Any]:
    """vLLM logs the reason when the class declines a layer."""
    experts = experts_class()
    return original(cls) if experts is None else {NAME: experts, **original(cls)}


def _promote_triton(
    original: Callable[..., Any],
    moe_config: Any,
    weight_key: Any,
    activation_key: Any,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    """Only for a layer that we take, or vLLM's Triton kernel would displace its first choice."""
    from vllm import envs

    backends = original(moe_config, weight_key, activation_key, *args, **kwargs)
    experts = experts_class()
    if experts is None or moe_config.moe_backend != "auto":
        return backends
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
    experts = experts_class() if backend.name == "TRITON" else None
    return original(backend) if experts is None else [experts, *original(backend)]


def _offer_linear(
    original: Callable[..., Any], config: Any, possible_kernels: Any, *args: Any, **kwargs: Any
) -> Any:
    """`register_linear_kernel` would put the class last, behind Marlin."""
    options, key = current_options(), getattr(config, "activation_quant_key", None)
    if options is None or key is None or not key.scale.group_shape.is_per_group():
        return original(config, possible_kernels, *args, **kwargs)
    ours: Any
    try:
        from sm12x_plugin.engines.vllm import linear, linear_deep_gemm

        problem, ours = linear.layer_problem(config, options), linear.Sm12xLinearKernel
        if problem is None and linear_deep_gemm.suits(config):
            ours = linear_deep_gemm.Sm12xDeepGemmLinearKernel
    except (ImportError, AttributeError) as error:
        problem = f"this vLLM version is not supported: {error}"
    if problem is None:
        possible_kernels = {
            platform: [ours, *kernels] for platform, kernels in possible_kernels.items()
        }
    else:
        log_once(logging.INFO, f"vLLM's own kernel runs this block-FP8 linear layer: {problem}")
    return original(config, possible_kernels, *args, **kwargs)


LINEAR = Hook(
    "vllm.model_executor.kernels.linear:choose_scaled_mm_linear_kernel",
    ("config", "possible_kernels"),
    _offer_linear,
    "block-FP8 linear layers are offered to the plugin's kernels first",
)
