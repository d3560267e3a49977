"""vLLM's NVFP4, MXFP4 and MX-FP6 linear layers on our kernels, taken as its MXFP8 ones are."""

import copy
import functools
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import NVFP4, WeightFormat
from sm12x_plugin.engines import nvfp4, swizzled
from sm12x_plugin.engines.repacking import Process, one_token
from sm12x_plugin.engines.vllm import compat, mxfp8_linear

# For the op, which takes only tensors. By backend; none differs between layers.
_kernels: dict[str, Any] = {}


def format_of(kernel: Any, layer: Any) -> WeightFormat:
    if layer.weight_scale.dtype == torch.float8_e4m3fn:
        return NVFP4._replace(weight_only=not hasattr(layer, "input_global_scale_inv"))
    key = getattr(kernel.config, "weight_quant_key", None)
    by_key = {
        compat.kMxfp6E2M3Static: formats.MXFP6_E2M3,
        compat.kMxfp6E3M2Static: formats.MXFP6_E3M2,
    }
    return by_key.get(key, formats.MXFP4)


def beside_cutlass(backend: str, process: Process, kernel: Any, layer: Any) -> None:
    """`backend` is vLLM's own CUTLASS kernel or FlashInfer's. They have one layout."""
    shape, is_ours = layer.weight.shape, mxfp8_linear.is_offered(kernel, layer, NVFP4)
    process(kernel, layer)
    if not is_ours or layer.weight.shape != shape:  # It pads some sizes.
        return
    _kernels[backend], shared = copy.copy(kernel), _SHARED[backend]

    def apply(layer: Any, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):  # The model has rounded it to four bits already.
            return type(kernel).apply_weights(kernel, layer, x, bias)
        scales = layer.weight_global_scale, layer.input_global_scale_inv, layer.alpha
        out = shared.run(x, layer.weight, layer.weight_scale, *scales)
        return out if bias is None else out + bias

    call = one_token(layer, NVFP4, layer.weight_global_scale)
    largest = nvfp4.largest_input(1 / layer.input_global_scale_inv)
    shared.try_ours(call, layer.input_global_scale_inv, layer.alpha, largest)
    kernel.apply_weights = apply


def _stock(
    backend: str,
    scale: torch.Tensor,
    input_divisor: torch.Tensor,
    alpha: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
) -> torch.Tensor:
    layer = SimpleNamespace(
        weight=weight,
        weight_scale=scale,
        input_global_scale_inv=input_divisor,
        alpha=alpha,
        input_size_per_partition=x.shape[-1],
        output_size_per_partition=len(weight),
    )
    return _kernels[backend].apply_weights(layer, x)


_SHARED = {
    backend: swizzled.Nvfp4Op(
        f"vllm_nvfp4_beside_{backend}",
        mxfp8_linear.plans,
        compat.ENGINE.sharing(backend),
        functools.partial(_stock, backend),
    )
    for backend in ("flashinfer_cutlass", "cutlass")
}
