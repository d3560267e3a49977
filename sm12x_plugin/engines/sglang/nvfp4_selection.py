"""The places at which SGLang's NVFP4 layers reach our kernels."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.sglang import compat

_MODELOPT = f"{compat.LAYERS}.quantization.modelopt_quant"
_COMPRESSED = f"{compat.LAYERS}.quantization.compressed_tensors.schemes.compressed_tensors"
# Each with its module, the name of its product and the releases that have it.
METHODS = {
    "ModelOptNvFp4FusedMoEMethod": (_MODELOPT, "apply", ""),
    "CompressedTensorsW4A4Nvfp4MoE": (f"{_COMPRESSED}_w4a4_nvfp4_moe", "apply_weights", ""),
    "CompressedTensorsW4A16Nvfp4MoE": (
        f"{_COMPRESSED}_w4a16_nvfp4_moe",
        "apply_weights",
        ">=0.5.22",
    ),
}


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


EXPERTS = Feature(
    compat.ENGINE,
    "NVFP4 experts",
    tuple(
        Hook(
            f"{module}:{method}.{name}", keys, around, reason, releases=releases, borrows_name=True
        )
        for method, (module, apply, releases) in METHODS.items()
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
    ),
    needs=tuple(compat.NVFP4_EXPERTS),
)
LINEAR = Feature(
    compat.ENGINE,
    "NVFP4 linear layers",
    tuple(
        Hook(f"{_MODELOPT}:{method}.{name}", keys, around, reason, borrows_name=True)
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
