"""Puts our classes first in line where vLLM chooses a MoE or linear kernel."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.enable import NAME
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import current_options
from sm12x_plugin.policy import ops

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
    options, key = current_options(), getattr(config, "activation_quant_key", None)
    if options is None or key is None or not key.scale.group_shape.is_per_group():
        return original(config, possible_kernels, *args, **kwargs)
    from sm12x_plugin.engines.vllm import linear, linear_deep_gemm

    if problem := linear.layer_problem(config, options):
        log_once(logging.INFO, f"vLLM's own kernel runs this block-FP8 linear layer: {problem}")
    else:
        ours: Any = linear.Sm12xLinearKernel
        if linear_deep_gemm.suits(config):
            ours = linear_deep_gemm.Sm12xDeepGemmLinearKernel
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
        f"{__package__}.linear_deep_gemm:Sm12xDeepGemmLinearKernel": "DeepGemmFp8BlockLinearKernel",
    },
)


# Backends that widen the weights to 16 bits. One that we do not know counts as native.
_NOT_NATIVE = ("MARLIN", "BATCHED_MARLIN", "HUMMING", "EMULATION", "TRITON_MXFP8")
# Subclasses whose constructors leave our choice alone. Another's might undo half of it.
_HARMLESS = ("MarlinMxfp4MoEMethod", "INCMxfp4MoEMethod")


def _layer_problem(experts: Any, config: Any, weights: str) -> str | None:
    weight_key = compat.kMxfp4Static if weights == "MXFP4" else compat.kMxfp8Static
    # Layers in any other activation format have a parallel config that we decline.
    _, reason = experts.is_supported_config(
        experts, config, weight_key, compat.kMxfp8Dynamic, experts.activation_format()
    )
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    return reason or ops.mx_size_problem(*sizes)


def _takes(config: Any, weights: str, problem: str | None, native: str | None) -> bool:
    import torch
    import triton

    level = logging.WARNING
    if problem is None and (options := current_options()):
        level, capability = logging.INFO, own_capability(torch.device(config.device).index)
        problem = ops.native_mx_problem(native, options)
        problem = problem or ops.emulated_mx_problem(capability, triton.__version__, options)
    if problem:
        log_once(level, f"vLLM's own kernel runs this {weights} MoE layer: {problem}")
    return problem is None


def _offer_mxfp4(
    owner: str, original: Callable[..., None], self: Any, moe: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, moe, *args, **kwargs)
    experts, backend = experts_class(), self.mxfp4_backend
    # NONE marks weights that only pass through, to be requantized.
    if backend.name == "NONE":
        return
    weight_only = backend.name in _NOT_NATIVE and not getattr(self, "use_cutlass_mxfp4", False)
    problem = _layer_problem(experts, moe, "MXFP4") or _method_problem(self, owner)
    if _takes(moe, "MXFP4", problem, None if weight_only else self.experts_cls.__name__):
        self.mxfp4_backend, self.experts_cls = backend.B12X_MXFP4_MXFP8, experts
        self.use_cutlass_mxfp4 = False


def _method_problem(method: Any, owner: str) -> str | None:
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
    experts = experts_class()
    native = None if backend.name in _NOT_NATIVE else original(backend, config).__name__
    problem = _layer_problem(experts, config, "MXFP8")
    if not _takes(config, "MXFP8", problem, native):
        return original(backend, config)
    if backend.name != "TRITON_MXFP8":
        raise ValueError("sm12x takes this layer")
    return experts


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
