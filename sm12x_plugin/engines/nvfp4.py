"""Reads NVFP4 layers as both engines load them, by ModelOpt's names or compressed-tensors'."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.core.formats import Layout, WeightFormat
from sm12x_plugin.ops.moe.args import MoeWeights
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy.gates import nvfp4_shape_refusal
from sm12x_plugin.runtime.dtypes import FP4_MAX, FP8_MAX, view_scales

_MATRICES = "w13", "w2"
_FACTORS = "sm12x_part_factors"


def keep(layer: Any, name: str, value: Any) -> None:
    """Store a tensor as a layer's parameter, which the engines move along with its expert."""
    if (kept := getattr(layer, name, None)) is None or kept.is_meta:
        layer.register_parameter(name, torch.nn.Parameter(value.clone(), requires_grad=False))
    else:  # A reload, after which CUDA graphs still read the same memory.
        kept.data.copy_(value)


def _factor(layer: Any, modelopts: str, divisor: str) -> torch.Tensor:
    """Return a global scale by ModelOpt's name, or by that of compressed-tensors' reciprocal."""
    return (
        1 / getattr(layer, divisor).data
        if hasattr(layer, divisor)
        else getattr(layer, modelopts).data
    )


def global_scale(layer: Any, matrix: str) -> torch.Tensor:
    return _factor(layer, f"{matrix}_weight_scale_2", f"{matrix}_weight_global_scale")


def keep_global_scales(layer: Any) -> None:
    """Keep the experts' global scales, before the engine merges and rescales its own."""
    for matrix in _MATRICES:
        keep(layer, f"{matrix}_sm12x_scale", global_scale(layer, matrix))


def why_needed(layer: Any, spec: MoeSpec, on_flashinfer: bool) -> str | None:
    """Return why the engine's kernel would be less exact for these experts, or fail on them."""
    gate, up = global_scale(layer, "w13").unbind(1)
    if not gate.is_meta and not torch.equal(gate, up):
        return "gate and up have two global scales, and the engine's kernel would use one for both"
    if on_flashinfer and spec.format.weight_only:
        return "FlashInfer would round a weight-only checkpoint's activations to four bits"
    return nvfp4_shape_refusal(spec.hidden, spec.inner) if on_flashinfer else None


def largest_input(input_scale: torch.Tensor) -> float | None:
    """Return the largest input that a checkpoint was calibrated for. The engines clip at it."""
    return None if input_scale.is_meta else FP4_MAX * FP8_MAX * input_scale.max().item()


def experts_largest_input(layer: Any) -> float | None:
    return largest_input(_factor(layer, "w13_input_scale", "w13_input_global_scale"))


def weights_of(
    layer: Any, format: WeightFormat, layout: Layout | None, up_first: bool
) -> MoeWeights:
    """Return views of a layer of experts, whose global scales have been kept."""
    weights, scales = [], []
    for matrix in _MATRICES:
        weight = _first_of(layer, f"{matrix}_weight", f"{matrix}_weight_packed")
        scale = _first_of(layer, f"{matrix}_blockscale_swizzled", f"{matrix}_weight_scale")
        weights.append(weight)
        scales.append(view_scales(layout, format, weight, scale))
    return MoeWeights(
        weights[0],
        weights[1],
        scales[0],
        scales[1],
        format,
        w13_global_scale=layer.w13_sm12x_scale.data,
        w2_global_scale=layer.w2_sm12x_scale.data,
        up_first=up_first,
    )


def _first_of(layer: Any, *names: str) -> torch.Tensor:
    return next(found.data for name in names if (found := getattr(layer, name, None)) is not None)


def process_merged(product: str, original: Callable[..., None], method: Any, layer: Any) -> None:
    """Give each part of a merged dense layer, such as q, k and v, its own global scale.

    The engines' kernels take one for the layer. So all parts get the largest before the engine
    sees them, and a factor on each part's columns of the output makes up for that, whichever
    kernel runs. `product` is the name of the method's forward function.
    """
    _share_the_largest_scale(layer)
    original(method, layer)
    if hasattr(layer, _FACTORS):
        setattr(method, product, functools.partial(_scaled, getattr(type(method), product), method))


def _share_the_largest_scale(layer: Any) -> None:
    # compressed-tensors stores reciprocals.
    is_divisor = getattr(layer, "weight_scale_2", None) is None
    stored = getattr(layer, "weight_global_scale" if is_divisor else "weight_scale_2", None)
    widths = getattr(layer, "logical_widths", ())
    if stored is None or stored.is_meta or stored.shape != (len(widths),):
        return
    scales = 1 / stored.data.float() if is_divisor else stored.data.float()
    # The engine has its own words for a part that did not load.
    is_loaded = (scales.isfinite() & (scales > 0)).all()
    if is_loaded and (len(scales.unique()) > 1 or hasattr(layer, _FACTORS)):
        counts = torch.tensor(widths, device=scales.device)
        keep(layer, _FACTORS, (scales / scales.max()).repeat_interleave(counts))
        stored.data.fill_(stored.data[scales.argmax()].item())


def _scaled(
    product: Callable[..., torch.Tensor], method: Any, layer: Any, x: Any, bias: Any = None
) -> torch.Tensor:
    if (factors := getattr(layer, _FACTORS, None)) is None:  # Layers may share their method.
        return product(method, layer, x, bias)
    out = product(method, layer, x, None)
    scaled = out * factors if bias is None else torch.addcmul(bias, out, factors)
    return scaled.to(out.dtype)
