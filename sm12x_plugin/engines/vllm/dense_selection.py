"""The places at which vLLM's microscaled dense layers and DeepSeek-V4's wo_a reach our kernels."""

import functools
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat


def _beside_flashinfer(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import mxfp8_linear

    mxfp8_linear.beside_flashinfer(original, self, layer)


def _in_place_of_marlin(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import mxfp8_linear

    mxfp8_linear.in_place_of("marlin", original, self, layer)


def _beside_cutlass(backend: str, original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import packed_linear

    packed_linear.beside_cutlass(backend, original, self, layer)


def _in_place_of(backend: str, original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import mxfp8_linear, packed_linear

    mxfp8_linear.in_place_of(backend, original, self, layer, packed_linear.format_of(self, layer))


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
    target = f"{compat.LINEAR_KERNELS}.{kernel}LinearKernel.process_weights_after_loading"
    return Hook(target, ("self", "layer"), around, reason)


MXFP8_LINEAR = Feature(
    compat.ENGINE,
    "MXFP8 linear layers",
    (
        _after_loading(
            "mxfp8.flashinfer:FlashInferCutlassMxfp8",
            _beside_flashinfer,
            "MXFP8 linear layers in FlashInfer's layout go to the faster kernel at each batch size",
        ),
        _after_loading(
            "mxfp8.marlin:MarlinMxfp8",
            _in_place_of_marlin,
            "MXFP8 linear layers that would go to Marlin are offered to the plugin's kernels",
        ),
    ),
    needs=tuple(compat.MXFP8_LINEAR),
)
# By format, the backends that repack its weights or only emulate it, with their kernels.
REPACKING = {
    "nvfp4": {"marlin": "MarlinNvFp4", "humming": "HummingNvFp4"},
    "mxfp4": {"marlin": "MarlinMxFp4", "humming": "HummingMxFp4"},
    "mxfp6": {"humming": "HummingMxFp6", "emulation": "EmulationMxfp6"},
}
PACKED_LINEAR = Feature(
    compat.ENGINE,
    "NVFP4, MXFP4 and MX-FP6 linear layers",
    (
        *(
            _after_loading(
                kernel,
                functools.partial(_beside_cutlass, backend),
                "NVFP4 layers in CUTLASS's layout go to the faster kernel at each batch size",
            )
            for backend, kernel in (
                ("flashinfer_cutlass", "nvfp4.flashinfer:FlashInferCutlassNvFp4"),
                ("cutlass", "nvfp4.cutlass:CutlassNvFp4"),
            )
        ),
        *(
            _after_loading(
                f"{format}.{backend}:{kernel}",
                functools.partial(_in_place_of, backend),
                f"linear layers that would go to {kernel} are offered to the plugin's kernels",
            )
            for format, kernels in REPACKING.items()
            for backend, kernel in kernels.items()
        ),
    ),
    needs=tuple(compat.PACKED_LINEAR),
)
WO_A = Feature(
    compat.ENGINE,
    "DeepSeek-V4's wo_a",
    (
        Hook(
            f"{compat.O_PROJ}:fp8_einsum",
            (),
            _einsum,
            "DeepSeek-V4's wo_a goes to the faster kernel at each batch size",
        ),
        _after_loading(
            "mxfp8.emulation:EmulationMxfp8",
            _keep_in_fp8,
            "DeepSeek-V4.1's wo_a stays in FP8, on the plugin's kernels",
        ),
        Hook(
            f"{compat.O_PROJ}:compute_fp8_einsum_recipe",
            ("block_size",),
            _recipe,
            "the input of DeepSeek-V4.1's wo_a is quantized to MXFP8 on every card",
        ),
    ),
    needs=(*compat.MXFP8_LINEAR, *compat.WO_A),
)
