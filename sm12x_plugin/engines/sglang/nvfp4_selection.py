"""The places at which SGLang's NVFP4 layers reach our kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sm12x_plugin.engines import source
from sm12x_plugin.engines.enable import merged_nvfp4_feature
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.sglang import compat

_MODELOPT = f"{compat.LAYERS}.quantization.modelopt_quant"
_COMPRESSED = f"{compat.LAYERS}.quantization.compressed_tensors.schemes.compressed_tensors"
# Older releases lack it.
_WEIGHT_ONLY = "CompressedTensorsW4A16Nvfp4MoE"
# Each with its module and the name of its product.
METHODS = {
    "ModelOptNvFp4FusedMoEMethod": (_MODELOPT, "apply"),
    "CompressedTensorsW4A4Nvfp4MoE": (f"{_COMPRESSED}_w4a4_nvfp4_moe", "apply_weights"),
    _WEIGHT_ONLY: (f"{_COMPRESSED}_w4a16_nvfp4_moe", "apply_weights"),
}


def _is_needed(method: str) -> bool:
    return method != _WEIGHT_ONLY or source.has(f"{METHODS[method][0]}:{method}")


def _process_experts(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.sglang import nvfp4_moe

    if type(self).__name__ in METHODS:
        nvfp4_moe.process(original, self, layer)
    else:
        nvfp4_moe.leave(f"{type(self).__name__} lays the weights out itself")
        original(self, layer)


def _apply_experts(
    original: Callable[..., Any], self: Any, layer: Any, dispatch_output: Any
) -> Any:
    if getattr(self, "sm12x", None) is None:
        return original(self, layer, dispatch_output)
    from sm12x_plugin.engines.sglang import nvfp4_moe

    return nvfp4_moe.apply(original, self, layer, dispatch_output)


def _process_linear(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.sglang import nvfp4_linear

    nvfp4_linear.process(original, self, layer)


def _apply_linear(
    original: Callable[..., Any], self: Any, layer: Any, x: Any, bias: Any = None
) -> Any:
    """A tuple is an input that the model has rounded to four bits already."""
    if (ours := getattr(self, "sm12x", None)) is None or isinstance(x, tuple):
        return original(self, layer, x, bias)
    return ours(layer, x, bias)


_SHAPE_CHECK = f"{_MODELOPT}:_check_implicit_cutlass_gated_rows"
# The launcher's gate has refused those that our kernels would not take.
_ANY_SHAPE = Hook(
    _SHAPE_CHECK,
    ("intermediate_size_per_partition",),
    lambda original, intermediate_size_per_partition: None,
    "NVFP4 experts of a size that FlashInfer rejects are loaded for the plugin's kernels",
    partial(source.has, _SHAPE_CHECK),
)
_ON_METHODS = tuple(
    Hook(f"{module}:{method}.{name}", keys, around, reason, partial(_is_needed, method))
    for method, (module, apply) in METHODS.items()
    for name, keys, around, reason in (
        (
            "process_weights_after_loading",
            ("self", "layer"),
            _process_experts,
            "NVFP4 experts are offered to the plugin's kernels",
        ),
        (
            apply,
            ("self", "layer", "dispatch_output"),
            _apply_experts,
            "NVFP4 experts go to the faster kernel at each batch size",
        ),
    )
)
EXPERTS = Feature(
    compat.ENGINE, "NVFP4 experts", (*_ON_METHODS, _ANY_SHAPE), tuple(compat.NVFP4_EXPERTS)
)
LINEAR = Feature(
    compat.ENGINE,
    "NVFP4 linear layers",
    tuple(
        Hook(f"{_MODELOPT}:{method}.{name}", keys, around, reason)
        for method in ("ModelOptFp4LinearMethod", "ModelOptNvFp4A16LinearMethod")
        for name, keys, around, reason in (
            (
                "process_weights_after_loading",
                ("self", "layer"),
                _process_linear,
                "NVFP4 linear layers are offered to the plugin's kernels",
            ),
            (
                "apply",
                ("self", "layer", "x", "bias"),
                _apply_linear,
                "NVFP4 linear layers go to the faster kernel at each batch size",
            ),
        )
    ),
    needs=tuple(compat.NVFP4_LINEAR),
)
_WEIGHT_ONLY_LINEAR = f"{_COMPRESSED}_w4a16_nvfp4:CompressedTensorsW4A16Fp4"
MERGED = merged_nvfp4_feature(
    compat.ENGINE,
    {
        f"{_MODELOPT}:ModelOptFp4LinearMethod": "apply",
        f"{_MODELOPT}:ModelOptNvFp4A16LinearMethod": "apply",
        f"{_COMPRESSED}_w4a4_nvfp4:CompressedTensorsW4A4Fp4": "apply_weights",
        _WEIGHT_ONLY_LINEAR: "apply_weights",
    },
    newer=_WEIGHT_ONLY_LINEAR,
)
