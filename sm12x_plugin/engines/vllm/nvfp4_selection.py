"""The places at which vLLM's NVFP4 experts reach our kernels."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.enable import merged_nvfp4_feature
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat, mx_selection, selection

_METHODS = (
    "modelopt:ModelOptNvFp4FusedMoE",
    f"{mx_selection.COMPRESSED}_nvfp4:CompressedTensorsW4A4Nvfp4MoEMethod",
)


def _process(original: Callable[..., None], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.vllm import nvfp4_moe

    nvfp4_moe.process(original, self, layer)


def _try_beside_flashinfer(*args: Any) -> Any:
    from sm12x_plugin.engines.vllm import nvfp4_moe

    return nvfp4_moe.try_beside_flashinfer(*args)


EXPERTS = Feature(
    compat.ENGINE,
    "NVFP4 experts",
    tuple(
        hook
        for method in _METHODS
        for hook in (
            Hook(
                f"{compat.LAYERS}.quantization.{method}.process_weights_after_loading",
                ("self", "layer"),
                _process,
                "NVFP4 experts are offered to the plugin's kernels",
            ),
            mx_selection.sharing_hook(
                method,
                _try_beside_flashinfer,
                "NVFP4 experts in FlashInfer's layout go to the faster kernel at each batch size",
            ),
        )
    ),
    needs=tuple(compat.NVFP4),
    builds_on=selection.EXPERTS,
)
_QUANTIZATION = f"{compat.LAYERS}.quantization"
MERGED = merged_nvfp4_feature(
    compat.ENGINE,
    {
        f"{_QUANTIZATION}.modelopt:ModelOptLinearMethod": "apply",
        f"{_QUANTIZATION}.quark.schemes.quark_nvfp4:QuarkNVFP4": "apply_weights",
        f"{_QUANTIZATION}.compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4:"
        "CompressedTensorsW4A4Fp4": "apply_weights",
    },
)
