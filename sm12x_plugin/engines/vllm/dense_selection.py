"""The places at which vLLM's MXFP8 dense layers and DeepSeek-V4's wo_a reach our kernels."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat

_KERNELS = f"{compat.LINEAR_KERNELS}.mxfp8"
_O_PROJ = "vllm.models.deepseek_v4.nvidia.ops.o_proj"


def _beside_flashinfer(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import mxfp8_linear

    mxfp8_linear.beside_flashinfer(original, self, layer)


def _in_place_of_marlin(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import mxfp8_linear

    mxfp8_linear.in_place_of_marlin(original, self, layer)


def _keep_in_fp8(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import wo_a

    wo_a.keep_in_fp8(original, self, layer)


def _recipe(original: Callable[..., Any], block_size: int = 128) -> Any:
    """Before sm_100, vLLM would quantize the input of any FP8 wo_a in groups of 128."""
    return ((1, 1, 32), True) if block_size == 32 else original(block_size)


def _einsum(original: Callable[..., Any], equation: str, *tensors: Any, **options: Any) -> Any:
    from sm12x_plugin.engines.vllm import wo_a

    def deep_gemm(*operands: Any) -> Any:
        return original(equation, *operands, **options)

    is_known = equation == "bhr,hdr->bhd" and len(tensors) == 3 and options.keys() == {"recipe"}
    return None if is_known and wo_a.try_einsum(deep_gemm, *tensors) else deep_gemm(*tensors)


def _after_loading(kernel: str, around: Callable[..., None], reason: str) -> Hook:
    target = f"{_KERNELS}.{kernel}Mxfp8LinearKernel.process_weights_after_loading"
    return Hook(target, ("self", "layer"), around, reason, borrows_name=True)


MXFP8_LINEAR = Feature(
    compat.ENGINE,
    "MXFP8 linear layers",
    (
        _after_loading(
            "flashinfer:FlashInferCutlass",
            _beside_flashinfer,
            "MXFP8 linear layers in FlashInfer's layout go to the faster kernel at each batch size",
        ),
        _after_loading(
            "marlin:Marlin",
            _in_place_of_marlin,
            "MXFP8 linear layers that would go to Marlin are offered to the plugin's kernels",
        ),
    ),
    needs=tuple(compat.MXFP8_LINEAR),
)
WO_A = Feature(
    compat.ENGINE,
    "DeepSeek-V4's wo_a",
    (
        Hook(
            f"{_O_PROJ}:fp8_einsum",
            (),
            _einsum,
            "DeepSeek-V4's wo_a goes to the faster kernel at each batch size",
        ),
        _after_loading(
            "emulation:Emulation",
            _keep_in_fp8,
            "DeepSeek-V4.1's wo_a stays in FP8, on the plugin's kernels",
        ),
        Hook(
            f"{_O_PROJ}:compute_fp8_einsum_recipe",
            ("block_size",),
            _recipe,
            "the input of DeepSeek-V4.1's wo_a is quantized to MXFP8 on every card",
        ),
    ),
    needs=tuple(compat.MXFP8_LINEAR),
)
