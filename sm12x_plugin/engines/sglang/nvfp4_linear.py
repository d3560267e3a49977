"""ModelOpt's NVFP4 linear layers in SGLang on our kernels: beside FlashInfer's, or for Marlin's."""

import copy
import functools
import logging
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.core.formats import NVFP4, WeightFormat
from sm12x_plugin.engines import nvfp4, swizzled
from sm12x_plugin.engines.repacking import Process, one_token, rival_on_copies, whole_layer_op
from sm12x_plugin.engines.sglang import card, compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.linear import plans
from sm12x_plugin.linear.args import LinearArgs

_FLASHINFER = compat.ENGINE.sharing("flashinfer_cutlass")
_MARLIN = compat.ENGINE.baseline("marlin", "marlin")
# For the op, which takes only tensors. It holds nothing that differs between layers.
_stock = SimpleNamespace(apply=None)


def process(original: Process, method: Any, layer: Any) -> None:
    """Leaves in `method.sm12x` a function to run in place of its `apply`, or None."""
    method.sm12x = None
    format = NVFP4._replace(weight_only="A16" in type(method).__name__)
    backend = "marlin" if format.weight_only else compat.get_fp4_gemm_runner_backend().value
    # `merged_nvfp4` has given all parts of a merged layer the same one.
    call = one_token(layer, format, layer.weight_scale_2.max().float())
    choice = card.choose(call.as_grouped().spec, None)
    if reason := _why_unsupported(method, layer, backend) if choice.takes else choice.why:
        log_once(logging.INFO, f"SGLang's own kernel runs this NVFP4 linear layer: {reason}")
        return original(method, layer)

    nvfp4.keep(layer, "sm12x_scale", call.global_scale)
    stock = type(method).apply
    if backend == "marlin":
        rival = rival_on_copies(method, layer, original, stock)
        if not plans.takes_whole(call, layer.params_dtype, _MARLIN, rival):
            return original(method, layer)
        method.sm12x = functools.partial(_apply_whole, format)
        return None
    largest = nvfp4.largest_input(layer.input_scale)
    original(method, layer)
    if layer.weight.shape == call.weight.shape:  # It pads some sizes.
        _stock.apply = functools.partial(stock, copy.copy(method))
        call = call._replace(weight=layer.weight, weight_scale=layer.weight_scale_interleaved)
        _shared.try_ours(call, layer.input_scale_inv, layer.alpha, largest)
        method.sm12x = _apply_shared
    return None


def _why_unsupported(method: Any, layer: Any, backend: str) -> str | None:
    if backend not in ("flashinfer_cutlass", "marlin"):
        return f"the plugin does not take NVFP4 layers from {backend}"
    if compat.get_exec().kernel.fp4_gemm_runner_backend == "marlin":
        return "its Marlin kernel was asked for"
    if backend == "marlin" and not hasattr(layer, "input_size"):
        return "SGLang knows a quantized head by Marlin's layout"
    if getattr(method.quant_config, "is_awq", False):
        return "kernel does not support AWQ's scales on the input"
    if getattr(layer, "_interleave_for_swiglu_fusion", False):
        return "the model fuses its activation into this layer"
    return card.why_unsupported()


def _apply_whole(format: WeightFormat, layer: Any, x: torch.Tensor, bias: Any) -> torch.Tensor:
    return _whole(
        LinearArgs(x, layer.weight, layer.weight_scale, format, None, bias, None, layer.sm12x_scale)
    )


def _apply_shared(layer: Any, x: torch.Tensor, bias: Any) -> torch.Tensor:
    scales = layer.weight_scale_interleaved, layer.sm12x_scale, layer.input_scale_inv, layer.alpha
    out = _shared.run(x, layer.weight, *scales)
    return out if bias is None else out + bias


def _flashinfer(
    scale: torch.Tensor,
    input_divisor: torch.Tensor,
    alpha: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
) -> torch.Tensor:
    layer = SimpleNamespace(
        weight=weight,
        weight_scale_interleaved=scale,
        input_scale_inv=input_divisor,
        alpha=alpha,
        output_size_per_partition=len(weight),
    )
    return _stock.apply(layer, x)


_shared = swizzled.Nvfp4Op("sglang_shared_nvfp4_linear", plans, _FLASHINFER, _flashinfer)
_whole = whole_layer_op("sglang_whole_linear", plans)
