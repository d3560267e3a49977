"""vLLM's MXFP8 linear layers on our kernels.

vLLM's kernel object stays, as models ask for its type before they fuse their quantization into
another op. Only its `apply_weights` is replaced, once the layer has passed its proof.
"""

import copy
import functools
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.core.formats import MXFP8
from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.engines import swizzled
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.vllm import compat, layers
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import note_machine
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.runtime.op import traced_only

Process = Callable[[Any, Any], None]

plans = CheckedPlans(layers.chooser, Names("the plugin's kernels", "vLLM's own kernel"), "linear")
_FLASHINFER = compat.ENGINE.sharing("flashinfer_cutlass")
_MARLIN = compat.ENGINE.baseline("marlin", "marlin")
# For the op, which takes only tensors. It holds nothing that differs between layers.
_stock = SimpleNamespace(flashinfer=None)


def is_offered(kernel: Any, layer: Any, groups: int = 1) -> bool:
    """Before the layer's weights are processed, which a reload does again."""
    vars(kernel).pop("apply_weights", None)
    n, k = layer.weight.shape[-2:]
    reason = layers.why_not_linear("mxfp8", layer.params_dtype)
    if getattr(kernel.config, "activation_quant_key", True) is None:
        reason = "16-bit activations were asked for"
    if not (reason or (choice := layers.choose(LinearSpec(n // groups, k, MXFP8), None)).takes):
        reason = choice.why
    if reason:
        log_once(logging.INFO, f"vLLM's own kernel runs this MXFP8 linear layer: {reason}")
    return reason is None


def beside_flashinfer(process: Process, kernel: Any, layer: Any) -> None:
    shape, is_ours = layer.weight.shape, is_offered(kernel, layer)
    process(kernel, layer)
    if is_ours and layer.weight.shape == shape:  # On other cards, it may pad the rows.
        _stock.flashinfer = copy.copy(kernel)
        # It is checked and raced now, because vLLM's warm-up may never call this layer.
        x = _one_token(layer)
        _try_shared(LinearArgs(x, layer.weight, layer.weight_scale, MXFP8), x.dtype)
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


def in_place_of_marlin(process: Process, kernel: Any, layer: Any) -> None:
    """Marlin repacks the weights, so the faster of the two gets the whole layer."""

    @functools.cache
    def repacked(weight: torch.Tensor) -> Any:
        twin = copy.copy(layer)
        twin._parameters = dict(layer._parameters, bias=None)
        for name, tensor in (("weight", weight[0]), ("weight_scale", layer.weight_scale)):
            setattr(twin, name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
        process(kernel, twin)
        return twin

    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        return kernel.apply_weights(repacked(weights.weight), batch.x[:, 0])

    is_ours = is_offered(kernel, layer)
    call = LinearArgs(_one_token(layer), layer.weight, layer.weight_scale, MXFP8)
    if is_ours and plans.takes_whole(call, layer.params_dtype, _MARLIN, rival):
        kernel.apply_weights = _apply_whole
    else:
        process(kernel, layer)
    note_machine()


def _apply_whole(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    out = _whole_op(x, layer.weight, layer.weight_scale)
    return out if bias is None else out + bias


def _whole_linear(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    out = plans.try_linear(LinearArgs(x, weight, scale, MXFP8), x.dtype, None)
    assert out is not None  # With no kernel to fall back on, it raises instead.
    return out


def _one_token(layer: Any) -> torch.Tensor:
    return layer.weight.new_zeros(1, layer.weight.shape[1], dtype=layer.params_dtype)


def _fake(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    dtype = rest[-1] if isinstance(rest[-1], torch.dtype) else x.dtype
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


_shared_op = traced_only("vllm_shared_mxfp8_linear", _shared_linear, _fake)
_whole_op = traced_only("vllm_mxfp8_linear", _whole_linear, _fake)
