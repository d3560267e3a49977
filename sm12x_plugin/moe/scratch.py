"""The op's intermediate tensors, cut from one allocation."""

import itertools
import math
from typing import NamedTuple

import torch

from sm12x_plugin.core.layers import MX_BLOCK
from sm12x_plugin.kernels.quantize import MAX_MAXIMA
from sm12x_plugin.moe.args import Shape
from sm12x_plugin.runtime.dtypes import FP8
from sm12x_plugin.runtime.launch import ceil_div

_ALIGNMENT = 128
# The routes' outputs dwarf the rest. Past this many, they are made and summed in slabs of columns.
_MOST_OUTPUTS_AT_ONCE = 56 * 2**20
# Each slab reads h again and drains the card twice.
_MOST_SLABS = 3
# Every tile's width divides it.
_SLAB_UNIT = 256


class Scratch(NamedTuple):
    x_values: torch.Tensor
    x_scales: torch.Tensor
    h: torch.Tensor
    route_outputs: torch.Tensor
    h_values: torch.Tensor
    h_scales: torch.Tensor
    maxima: torch.Tensor
    order: torch.Tensor
    bounds: torch.Tensor


class _Region(NamedTuple):
    start: int
    size: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + math.prod(self.size) * self.dtype.itemsize


class Slab(NamedTuple):
    """Output columns. The last slab may reach past them."""

    start: int
    width: int


def _outputs_at_once(shape: Shape, routes: int) -> int:
    units, each = ceil_div(shape.hidden, _SLAB_UNIT), routes * _SLAB_UNIT
    return min(units * each, max(_MOST_OUTPUTS_AT_ONCE, ceil_div(units, _MOST_SLABS) * each))


def slabs(shape: Shape, tokens: int) -> list[Slab]:
    """As few as `Scratch.route_outputs` allows, which holds one at a time as [routes, width]."""
    routes, units = tokens * shape.top_k, ceil_div(shape.hidden, _SLAB_UNIT)
    count = ceil_div(units, _outputs_at_once(shape, routes) // (routes * _SLAB_UNIT))
    edges = [units * index // count * _SLAB_UNIT for index in range(count + 1)]
    return [Slab(start, end - start) for start, end in itertools.pairwise(edges)]


def _layout(shape: Shape, tokens: int, dtype: torch.dtype) -> list[_Region]:
    """Where each field of Scratch lies."""
    routes = tokens * shape.top_k
    scale_dtype = torch.uint8 if shape.block == MX_BLOCK else torch.float32

    def after(size: tuple[int, ...], dtype: torch.dtype, *earlier: _Region) -> _Region:
        end = max((region.end for region in earlier), default=0)
        return _Region(ceil_div(end, _ALIGNMENT) * _ALIGNMENT, size, dtype)

    def groups(width: int, block: tuple[int, int] | None) -> int:
        return ceil_div(width, block[1]) if block else 1

    x_values = after((tokens, shape.hidden), FP8)
    x_scales = after((tokens, groups(shape.hidden, shape.block)), scale_dtype, x_values)
    h = after((routes, shape.inner), dtype, x_scales)
    # The three above are dead by the time that the down product is written.
    route_outputs = after((_outputs_at_once(shape, routes),), dtype)
    h_values = after((routes, shape.inner), FP8, h, route_outputs)
    h_scales = after((routes, groups(shape.inner, shape.w2_block)), scale_dtype, h_values)
    maxima = after((min(routes, MAX_MAXIMA),), torch.float32, h_scales)
    order = after((routes,), torch.int32, maxima)
    bounds = after((shape.experts + 1,), torch.int32, order)
    return [x_values, x_scales, h, route_outputs, h_values, h_scales, maxima, order, bounds]


def scratch_bytes(shape: Shape, tokens: int, dtype: torch.dtype) -> int:
    """Grows with the batch and ignores the plan: engines size it once, at their largest batch."""
    return _layout(shape, tokens, dtype)[-1].end


def cut_scratch(memory: torch.Tensor, shape: Shape, tokens: int, dtype: torch.dtype) -> Scratch:
    """Views of `memory`, which is `scratch_bytes` of uint8 and may hold anything."""
    return Scratch._make(
        memory[region.start : region.end].view(region.dtype).view(region.size)
        for region in _layout(shape, tokens, dtype)
    )
