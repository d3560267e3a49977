"""vLLM's MXFP8 linear layers on our kernels.

vLLM's kernel object stays, as models ask for its type before they fuse their quantization into
another op. Only its `apply_weights` is replaced, once the layer has passed its proof.
"""

import copy
import functools
import logging
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.core.formats import MXFP8, WeightFormat
from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.engines import swizzled
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.repacking import (
    Process,
    fake_linear,
    one_token,
    rival_on_copies,
    whole_layer_op,
)
from sm12x_plugin.engines.vllm import compat, layers
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import note_taken
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.runtime.op import traced_only

plans = CheckedPlans(layers.chooser, Names("the plugin's kernels", "vLLM's own kernel"), "linear")
_FLASHINFER = compat.ENGINE.sharing("flashinfer_cutlass")
# For the op, which takes only tensors. It holds nothing that differs between layers.
_stock = SimpleNamespace(flashinfer=None)


def is_offered(kernel: Any, layer: Any, format: WeightFormat = MXFP8, groups: int = 1) -> bool:
    """Before the layer's weights are processed, which a reload does again."""
    vars(kernel).pop("apply_weights", None)
    n, width = layer.weight.shape[-2:]
    spec = LinearSpec(n // groups, format.columns_in(width), format)
    scheme = format.name.partition("_")[0]
    if format.global_scale:
        scheme += "_w4a16" if format.weight_only else "_w4a4"
    reason = layers.why_not_linear(scheme, layer.params_dtype)
    if getattr(kernel.config, "activation_quant_key", True) is None or (
        format.is_mx and layers.is_weight_only("linear")
    ):
        reason = "16-bit activations were asked for"
    if not (reason or (choice := layers.choose(spec, None)).takes):
        reason = choice.why
    if reason:
        log_once(logging.INFO, f"vLLM's own kernel runs this {format.title} linear layer: {reason}")
    return reason is None


def beside_flashinfer(process: Process, kernel: Any, layer: Any) -> None:
    shape, is_ours = layer.weight.shape, is_offered(kernel, layer)
    process(kernel, layer)
    if is_ours and layer.weight.shape == shape:  # On other cards, it may pad the rows.
        _stock.flashinfer = copy.copy(kernel)
        _try_shared(one_token(layer, MXFP8, None), layer.params_dtype)
        kernel.apply_weights = _apply_shared


def _apply_shared(layer: Any, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    x_scale = None
    if quantized := compat.as_quantized_activation(x, compat.kMxfp8Dynamic):
        x, x_scale = quantized.data.view(quantized.orig_shape), quantized.scale
    out = _shared_op(x, layer.weight, layer.weight_scale, x_scale, layer.params_dtype)
    return out if bias is None else out + bias


def _shared_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    x_scale: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """One op for both kernels, as vLLM compiles one graph for every batch size."""
    if (out := _try_shared(LinearArgs(x, weight, scale, MXFP8, x_scale), dtype)) is not None:
        return out
    if x_scale is not None:
        x = compat.QuantizedActivation(
            x.flatten(0, -2), x_scale, dtype, x.shape, compat.kMxfp8Dynamic
        )
    return _flashinfer(scale, dtype, x, weight)


def _try_shared(call: LinearArgs, dtype: torch.dtype) -> torch.Tensor | None:
    stock = functools.partial(_flashinfer, call.weight_scale, dtype)
    return swizzled.try_linear(plans, _FLASHINFER, stock, call, dtype)


def _flashinfer(scale: torch.Tensor, dtype: torch.dtype, x: Any, weight: torch.Tensor) -> Any:
    layer = SimpleNamespace(
        weight=weight, weight_scale=scale, output_size_per_partition=len(weight), params_dtype=dtype
    )
    return _stock.flashinfer.apply_weights(layer, x)


def in_place_of(
    backend: str, process: Process, kernel: Any, layer: Any, format: WeightFormat = MXFP8
) -> None:
    """That backend repacks the weights, so the faster of the two gets the whole layer."""

    def apply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        global_scale = layer.weight_global_scale if format.global_scale else None
        return _apply_whole(
            LinearArgs(x, layer.weight, layer.weight_scale, format, None, bias, None, global_scale)
        )

    is_ours, theirs = is_offered(kernel, layer, format), compat.ENGINE.baseline(backend, backend)
    rival = rival_on_copies(kernel, layer, process, type(kernel).apply_weights)
    call = one_token(layer, format, layer.weight_global_scale if format.global_scale else None)
    if is_ours and plans.takes_whole(call, layer.params_dtype, theirs, rival):
        kernel.apply_weights = apply
        note_taken(call.as_grouped().spec)
    else:
        process(kernel, layer)


_shared_op = traced_only("vllm_shared_mxfp8_linear", _shared_linear, fake_linear)
_apply_whole = whole_layer_op("vllm_whole_linear", plans)
