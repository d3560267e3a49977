"""Offers vLLM's microscaled linear layers to our kernels as they load.

vLLM's kernel object stays, as models ask for its type before they fuse their quantization into
another op. Only its `apply_weights` is replaced.
"""

from typing import Any

import torch

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import MXFP8, NVFP4, WeightFormat
from sm12x_plugin.engines import nvfp4
from sm12x_plugin.engines.base import Backend
from sm12x_plugin.engines.linear import Process, load_layer
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.enable import note_taken
from sm12x_plugin.engines.vllm.server import SERVER, is_weight_only, why_not_linear
from sm12x_plugin.ops.linear.spec import LinearSpec


def process(backend: Backend, original: Process, self: Any, layer: Any) -> None:
    """Finish loading a layer for the kernel in this row of the table. A reload does it again."""
    vars(self).pop("apply_weights", None)
    format = _format_of(backend, self, layer)
    spec = LinearSpec(len(layer.weight), format.columns_in(layer.weight.shape[1]), format)
    if not is_offered(self, layer, spec):
        original(self, layer)
        return
    names, largest = ["weight", "weight_scale", *["weight_global_scale"] * format.is_nvfp4], None
    if format.is_nvfp4 and backend.layout:
        names += ["input_global_scale_inv", "alpha"]
        largest = nvfp4.largest_input(1 / layer.input_global_scale_inv)
    baseline = compat.ENGINE.baseline("linear", backend.formats, backend.name)
    ours = load_layer(SERVER, format, baseline, self, layer, original, _apply, names, largest)
    if ours is None:
        return

    def apply_weights(layer: Any, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        if isinstance(x, torch.Tensor) or not backend.layout:
            return ours(layer, x, bias)
        if format.is_nvfp4:  # The model has rounded it to four bits already.
            return type(self).apply_weights(self, layer, x, bias)
        quantized = compat.as_quantized_activation(x, compat.kMxfp8Dynamic)
        return ours(layer, quantized.data.view(quantized.orig_shape), bias, quantized.scale)

    self.apply_weights = apply_weights
    if not backend.layout:
        note_taken(spec)


def is_offered(kernel: Any, layer: Any, spec: LinearSpec) -> bool:
    """Return whether our kernels may have a layer that has just loaded, or log why not."""
    format, scheme = spec.format, spec.format.family
    if format.is_nvfp4:
        scheme += "_w4a16" if format.weight_only else "_w4a4"
    reason = why_not_linear(scheme, layer.params_dtype)
    has_16_bits = getattr(kernel.config, "activation_quant_key", True) is None
    if has_16_bits or (format.is_mx and is_weight_only("linear")):
        reason = "16-bit activations were asked for"
    if not (reason or (decision := SERVER.decide(spec)).takes):
        reason = decision.why
    if reason:
        SERVER.leave(f"this {format.title} linear layer", reason)
    return reason is None


def _format_of(backend: Backend, kernel: Any, layer: Any) -> WeightFormat:
    if backend.formats == "nvfp4":
        return NVFP4._replace(weight_only=not hasattr(layer, "input_global_scale_inv"))
    if backend.formats == "mxfp6":
        is_e2m3 = kernel.config.weight_quant_key == compat.kMxfp6E2M3Static
        return formats.MXFP6_E2M3 if is_e2m3 else formats.MXFP6_E3M2
    return MXFP8 if backend.formats == "mxfp8" else formats.MXFP4


def _apply(kernel: Any, layer: Any, x: Any) -> torch.Tensor:
    """Run vLLM's own product. An input in MXFP8 comes as its values and its scales."""
    if isinstance(x, tuple):
        values, scale = x
        described = layer.params_dtype, values.shape, compat.kMxfp8Dynamic
        x = compat.QuantizedActivation(values.flatten(0, -2), scale, *described)
    return type(kernel).apply_weights(kernel, layer, x)
