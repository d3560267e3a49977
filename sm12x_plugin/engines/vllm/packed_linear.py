"""vLLM's NVFP4, MXFP4 and MX-FP6 linear layers on our kernels, taken as its MXFP8 ones are."""

import copy
import functools
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import NVFP4, WeightFormat
from sm12x_plugin.engines import nvfp4, swizzled
from sm12x_plugin.engines.repacking import Process, fake_linear, one_token
from sm12x_plugin.engines.vllm import compat, mxfp8_linear
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.runtime.op import traced_only

# For the op, which takes only tensors and plain values. By backend; none differs between layers.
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
    _kernels[backend] = copy.copy(kernel)

    def apply(layer: Any, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):  # The model has rounded it to four bits already.
            return type(kernel).apply_weights(kernel, layer, x, bias)
        scales = layer.weight_global_scale, layer.input_global_scale_inv, layer.alpha
        out = _shared_op(x, layer.weight, layer.weight_scale, *scales, backend)
        return out if bias is None else out + bias

    call = one_token(layer, NVFP4, layer.weight_global_scale)
    largest = nvfp4.largest_input(1 / layer.input_global_scale_inv)
    _try_shared(call, layer.input_global_scale_inv, layer.alpha, backend, largest)
    kernel.apply_weights = apply


def _shared_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor,
    input_divisor: torch.Tensor,
    alpha: torch.Tensor,
    backend: str,
) -> torch.Tensor:
    call = LinearArgs(x, weight, scale, NVFP4, global_scale=global_scale)
    out = _try_shared(call, input_divisor, alpha, backend)
    return _stock(scale, input_divisor, alpha, backend, x, weight) if out is None else out


def _try_shared(
    call: LinearArgs,
    input_divisor: torch.Tensor,
    alpha: torch.Tensor,
    backend: str,
    largest_input: float | None = None,
) -> torch.Tensor | None:
    stock = functools.partial(_stock, call.weight_scale, input_divisor, alpha, backend)
    baseline = _baseline(backend)
    return swizzled.try_linear(
        mxfp8_linear.plans, baseline, stock, call, call.x.dtype, largest_input
    )


def _stock(
    scale: torch.Tensor,
    input_divisor: torch.Tensor,
    alpha: torch.Tensor,
    backend: str,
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


_baseline = functools.cache(compat.ENGINE.sharing)
_shared_op = traced_only("vllm_shared_nvfp4_linear", _shared_linear, fake_linear)
