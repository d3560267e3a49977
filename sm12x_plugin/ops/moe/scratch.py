"""The op's intermediate tensors, cut from one allocation."""

import functools
import itertools
import math
from typing import NamedTuple

import torch

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.kernels.quantize import MAX_MAXIMA
from sm12x_plugin.ops.moe.spec import MoeSpec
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
    # NVFP4's: those of x's rows, and then of h's.
    global_scales: torch.Tensor
    # h, where the down product reads it as it is.
    kept_h: torch.Tensor
    maxima: torch.Tensor
    order: torch.Tensor
    bounds: torch.Tensor


class Region(NamedTuple):
    """Where a tensor lies in the allocation."""

    start: int
    size: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + math.prod(self.size) * self.dtype.itemsize


class Slab(NamedTuple):
    """A range of output columns. The last slab may reach past the end."""

    start: int
    width: int


def after(size: tuple[int, ...], dtype: torch.dtype, *earlier: Region) -> Region:
    """Return the first aligned region that lies past these."""
    end = max((region.end for region in earlier), default=0)
    return Region(ceil_div(end, _ALIGNMENT) * _ALIGNMENT, size, dtype)


def views(memory: torch.Tensor, regions: list[Region]) -> list[torch.Tensor]:
    """Return each region of `memory`, which is uint8 and may hold anything."""
    if len(memory) < regions[-1].end:
        raise ValueError(f"the scratch has {len(memory)} bytes; expected {regions[-1].end}")
    return [memory[each.start : each.end].view(each.dtype).view(each.size) for each in regions]


def _outputs_at_once(spec: MoeSpec, routes: int) -> int:
    units, each = ceil_div(spec.hidden, _SLAB_UNIT), routes * _SLAB_UNIT
    most = max(_MOST_OUTPUTS_AT_ONCE, ceil_div(units, _MOST_SLABS) * each)
    if spec.format.is_nvfp4 and spec.format.keeps_activations:
        # Narrower slabs make up for the second byte of h.
        most = max(each, most - routes * spec.inner * 3 // 4)
    return min(units * each, most)


def slabs(spec: MoeSpec, tokens: int, mib: int = 0) -> list[Slab]:
    """Cut the output into as few slabs as `mib` and `Scratch.route_outputs` allow."""
    routes, units = tokens * spec.top_k, ceil_div(spec.hidden, _SLAB_UNIT)
    outputs = min(_outputs_at_once(spec, routes), mib * 2**19 or 2**63)
    count = ceil_div(units, max(1, outputs // (routes * _SLAB_UNIT)))
    edges = [units * index // count * _SLAB_UNIT for index in range(count + 1)]
    return [Slab(start, end - start) for start, end in itertools.pairwise(edges)]


@functools.lru_cache(maxsize=1024)
def _layout(spec: MoeSpec, tokens: int, dtype: torch.dtype) -> list[Region]:
    """Return where each field of Scratch lies."""
    routes = tokens * spec.top_k
    scale_dtype = torch.float32 if spec.format.activation_scale == "float32" else torch.uint8
    is_nvfp4 = spec.format.is_nvfp4
    value_dtype = torch.uint8 if is_nvfp4 else torch.bfloat16 if spec.format.microscaled else FP8
    hidden, inner = (size // 2 if is_nvfp4 else size for size in (spec.hidden, spec.inner))

    def groups(width: int, format: WeightFormat) -> int:
        return ceil_div(width, format.group or width)

    x_values = after((tokens, hidden), value_dtype)
    x_scales = after((tokens, groups(spec.hidden, spec.format)), scale_dtype, x_values)
    h = after((routes, spec.inner), dtype, x_scales)
    # The three above are dead by the time that the down product is written.
    route_outputs = after((_outputs_at_once(spec, routes),), dtype)
    h_values = after((routes, inner), value_dtype, h, route_outputs)
    h_scales = after((routes, groups(spec.inner, spec.down_format)), scale_dtype, h_values)
    narrower = after((_outputs_at_once(spec._replace(format=spec.format.in_bf16), routes),), dtype)
    kept_h = after((routes * is_nvfp4, spec.inner), dtype, narrower)
    if spec.format.is_mx:  # Its quantized values have room for 16 bits.
        kept_h = h_values._replace(dtype=dtype)
    global_scales = after((routes * is_nvfp4,), torch.float32, h_scales)
    maxima = after((min(routes, MAX_MAXIMA),), torch.float32, global_scales, kept_h)
    order = after((routes,), torch.int32, maxima)
    bounds = after((spec.experts + 1,), torch.int32, order)
    quantized = x_values, x_scales, h, route_outputs, h_values, h_scales
    return [*quantized, global_scales, kept_h, maxima, order, bounds]


def values_for(format: WeightFormat, values: torch.Tensor) -> torch.Tensor:
    """Return the buffer for activations. MX ones have room for bfloat16, and e4m3 takes half."""
    if format.is_in_bf16 or format.is_nvfp4:
        return values
    return values.view(-1).view(FP8)[: values.numel()].view(values.shape)


def scratch_bytes(spec: MoeSpec, tokens: int, dtype: torch.dtype) -> int:
    """Return a batch's scratch for any plan, as engines size it once at their largest batch."""
    return _layout(spec, tokens, dtype)[-1].end


def cut_scratch(memory: torch.Tensor, spec: MoeSpec, tokens: int, dtype: torch.dtype) -> Scratch:
    """Return the tensors in `memory`, which is `scratch_bytes` long."""
    return Scratch._make(views(memory, _layout(spec, tokens, dtype)))
