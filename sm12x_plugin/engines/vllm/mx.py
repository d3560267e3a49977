"""Hands MXFP4 and MXFP8 experts to our class before a backend of vLLM's repacks their weights.

vLLM's oracles take no outside backend for these formats. So our class goes by the name of one
that leaves the checkpoint's layout alone: b12x's for MXFP4, and Triton's for MXFP8.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.engines.vllm.log import log_once
from sm12x_plugin.engines.vllm.selection import EXPERTS, experts_class
from sm12x_plugin.engines.vllm.switch import current_options
from sm12x_plugin.policy import ops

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
