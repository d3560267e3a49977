"""Gives each part of a merged NVFP4 dense layer, such as q, k and v, its own global scale.

The engines' kernels take one for the layer. So all parts get the largest before the engine sees
them, and a factor on each part's columns of the output makes up for that, whichever kernel runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.engines.nvfp4 import keep

_FACTORS = "sm12x_part_factors"


def process(original: Callable[[Any, Any], None], method: Any, layer: Any, product: str) -> None:
    """Process a layer that has loaded. `product` is the name of the method's forward function."""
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
