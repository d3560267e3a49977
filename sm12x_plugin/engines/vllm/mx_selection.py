"""Gives microscaled experts to our kernels, whole or by batch size."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.engines import source
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import current_options, note_taken
from sm12x_plugin.engines.vllm.selection import EXPERTS, experts_class
from sm12x_plugin.policy.select import Baseline

# Subclasses whose constructors leave our choice alone. Another's might undo half of it.
_HARMLESS = ("MarlinMxfp4MoEMethod", "INCMxfp4MoEMethod")
_SHARING = "Mxfp4MoEMethod"
_APPLY = "self", "layer", "x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input"
COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4"


def leave(format: WeightFormat, reason: str, level: int = logging.WARNING) -> None:
    log_once(level, f"vLLM's own kernel runs this {format} MoE layer: {reason}")


def takes_whole(config: Any, format: WeightFormat, theirs: Baseline | None) -> bool:
    """vLLM's oracles take no outside backend for these formats, and most repack the weights.

    So our class goes by the name of one that does not: b12x's for MXFP4, and Triton's for MXFP8.
    """
    from sm12x_plugin.engines import trial
    from sm12x_plugin.engines.vllm import layers, moe

    spec, index = layers.spec_of(config, format), layers.index_of(config)
    if not (choice := layers.choose(spec, theirs, index)).takes:
        leave(format, choice.why, logging.INFO)
        return False

    def try_loader() -> str | None:
        producer = model.producer if (model := layers.current_model()) else ""
        return trial.why_fails(compat.ENGINE, layers.chooser, spec, producer, index)

    if failure := moe.plans.why_check_fails(spec, config.in_dtype, index, try_loader):
        leave(format, failure, logging.ERROR)
        return False
    if theirs and theirs.wastes_memory:
        log_once(logging.INFO, f"{spec} stays unpadded: {choice.why}")
    note_taken(spec)
    return True


def _offer_mxfp4(
    owner: str, original: Callable[..., None], self: Any, moe: Any, *args: Any, **kwargs: Any
) -> None:
    from sm12x_plugin.engines.vllm import layers

    original(self, moe, *args, **kwargs)
    format = formats.MXFP4._replace(weight_only=not _declares_activations(self))
    backend = self.mxfp4_backend
    # NONE marks weights that only pass through, to be requantized.
    if backend.name == "NONE":
        return
    if reason := layers.why_declined(experts_class(), moe, format) or _why_not_method(self, owner):
        leave(format, reason)
        return
    name = "CUTLASS" if getattr(self, "use_cutlass_mxfp4", False) else backend.name
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    padded = self.maybe_roundup_sizes(*sizes, moe.in_dtype, moe.moe_parallel_config)
    theirs = compat.ENGINE.baseline(name, "auto", padding=math.prod(padded) / math.prod(sizes))
    shares = (
        owner == _SHARING
        and name == "DEEPGEMM_MXFP4"
        and may_share(moe)
        and not (theirs.wastes_memory or format.weight_only)
    )
    if shares:
        self.shares_with_sm12x = True
        return
    layers.race_before_loading(moe, layers.spec_of(moe, format), theirs)
    if takes_whole(moe, format, theirs):
        self.mxfp4_backend, self.experts_cls = backend.B12X_MXFP4_MXFP8, experts_class(format)
        self.use_cutlass_mxfp4 = False


def _declares_activations(method: Any) -> bool:
    """Return whether the checkpoint has its experts' activations in eight bits or fewer."""
    from sm12x_plugin.engines.vllm import layers

    keys = getattr(method, "activation_key", None), getattr(method.moe, "qat_activation_key", None)
    return any(keys) or not layers.is_weight_only("moe")


def may_share(config: Any) -> bool:
    """Ranks exchange tokens quantized for vLLM's kernel. A preferred op needs no other kernel."""
    options, parallel = current_options(), config.moe_parallel_config
    is_asked_for = config.moe_backend != "auto" or options is None or "moe" in options.prefer
    is_alone = config.dp_size == 1 and not parallel.use_all2all_kernels
    return is_alone and not is_asked_for


def sharing_hook(method: str, try_ours: Callable[..., Any], reason: str) -> Hook:
    """For a method of vLLM's that may share its weights. `try_ours` leaves it a batch with None."""

    def apply(
        original: Callable[..., Any],
        self: Any,
        layer: Any,
        x: Any,
        topk_weights: Any,
        topk_ids: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if getattr(self, "shares_with_sm12x", False):
            from sm12x_plugin.moe.args import Batch

            batch = Batch(x.contiguous(), topk_weights.contiguous(), topk_ids.contiguous())
            if (out := try_ours(original, self, layer, batch)) is not None:
                return out
        return original(self, layer, x, topk_weights, topk_ids, *args, **kwargs)

    return Hook(f"{compat.LAYERS}.quantization.{method}.apply", _APPLY, apply, reason)


def _try_beside_deep_gemm(*args: Any) -> Any:
    from sm12x_plugin.engines.vllm import moe

    return moe.try_beside_deep_gemm(*args)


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
    from sm12x_plugin.engines.vllm import layers

    format = formats.MXFP8._replace(weight_only=layers.is_weight_only("moe"))
    theirs = compat.ENGINE.baseline(backend.name, "auto")
    if theirs.native:
        original(backend, config)  # One that cannot run the layer is no baseline.
    if reason := layers.why_declined(experts_class(), config, format):
        leave(format, reason)
        return original(backend, config)
    # This may not be the backend that vLLM would end on.
    theirs = theirs if theirs.native else theirs._replace(name=None)
    layers.race_before_loading(config, layers.spec_of(config, format), theirs)
    if not takes_whole(config, format, theirs):
        return original(backend, config)
    if backend.name != "TRITON_MXFP8":
        raise ValueError("sm12x takes this layer")
    return experts_class()


def _has_its_own_constructor(method: str) -> bool:
    """Newer releases derive the other methods from DeepSeek's, by way of this class."""
    packed = f"{compat.LAYERS}.quantization.mxfp4:PackedMxfp4MoEMethod"
    return method == _SHARING or not source.has(packed)


MXFP4 = Feature(
    compat.ENGINE,
    "MXFP4 experts",
    (
        sharing_hook(
            f"mxfp4:{_SHARING}",
            _try_beside_deep_gemm,
            "MXFP4 experts in DeepGEMM's layout go to the faster kernel at each batch size",
        ),
        *(
            Hook(
                f"{compat.LAYERS}.quantization.{module}:{method}.__init__",
                ("self", "moe"),
                functools.partial(_offer_mxfp4, method),
                f"MXFP4 experts in {layout} layout are offered to the plugin's kernels",
                functools.partial(_has_its_own_constructor, method),
            )
            for layout, module, method in (
                ("DeepSeek's", "mxfp4", "Mxfp4MoEMethod"),
                (
                    "compressed-tensors'",
                    f"{COMPRESSED}_mxfp4",
                    "CompressedTensorsW4A4Mxfp4MoEMethod",
                ),
                ("AutoRound's", "inc.schemes.inc_mxfp4_moe", "INCMxfp4MoEMethod"),
            )
        ),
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
        ),
    ),
    needs=tuple(compat.MXFP8),
    builds_on=EXPERTS,
)
