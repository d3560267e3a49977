"""Quantize rows of activations to NVFP4, for the FP4 MMA.

Each row has a global scale of its own, a power of two. So no value is clipped, as one past a
checkpoint's calibrated scale would be, and no row's result depends on another's.
"""

import torch
import triton
import triton.language as tl

from sm12x_plugin.kernels.nvfp4 import GROUP
from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.kernels.quantize import divide, exponent_above
from sm12x_plugin.runtime import dtypes
from sm12x_plugin.runtime.launch import Launch, ceil_div, next_power_of_2

_FP4_MAX = tl.constexpr(dtypes.FP4_MAX)
_FP8_MAX = tl.constexpr(dtypes.FP8_MAX)
_SMALLEST_AMAX = tl.constexpr(dtypes.SMALLEST_AMAX)
_VALUES_AT_ONCE = 4096


@triton.jit
def _to_e2m1(x: tl.tensor) -> tl.tensor:
    """Round to e2m1, ties to even. At this scale float32 turns subnormal where e2m1 does."""
    bits = (tl.abs(x) * 2.0**-126).to(tl.uint32, bitcast=True)
    magnitude = tl.minimum((bits + 0x1FFFFF + ((bits >> 22) & 1)) >> 22, 7)
    return magnitude | ((x.to(tl.uint32, bitcast=True) >> 28) & 8)


@triton.jit(do_not_specialize=["rows"])
def quantize_nvfp4_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    row_scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    GROUPS: tl.constexpr = WIDTH // GROUP
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    block = tl.arange(0, BLOCK_GROUPS)[None, :, None]
    source += row * source_stride + tl.arange(0, GROUP)[None, None, :]

    await_previous(PDL)
    sizes = tl.zeros((BLOCK_ROWS, BLOCK_GROUPS, GROUP), tl.float32)
    for first in range(0, GROUPS, BLOCK_GROUPS):
        group = first + block
        x = tl.load(source + group * GROUP, mask=(row < rows) & (group < GROUPS), other=0.0)
        size = tl.abs(x.to(tl.float32))
        sizes = tl.maximum(sizes, tl.where(size == size, size, float("inf")))
    amax = tl.max(tl.max(sizes, axis=2, keep_dims=True), axis=1, keep_dims=True)
    exponent = exponent_above(tl.div_rn(tl.maximum(amax, _SMALLEST_AMAX), _FP4_MAX * _FP8_MAX))
    # FP4 has no NaN, so the row's scale carries it.
    row_scale = tl.fma(amax, 0.0, (exponent << 23).to(tl.float32, bitcast=True))
    tl.store(row_scales + row, row_scale, mask=row < rows)

    for first in range(0, GROUPS, BLOCK_GROUPS):
        group = first + block
        inside = (row < rows) & (group < GROUPS)
        x = tl.load(source + group * GROUP, mask=inside, other=0.0).to(tl.float32)
        x *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        scale = divide(tl.max(tl.abs(x), axis=2, keep_dims=True), _FP4_MAX).to(tl.float8e4nv)
        codes = _to_e2m1(divide(x, tl.maximum(scale.to(tl.float32), 2.0**-9)))
        low, high = tl.split(tl.reshape(codes, (BLOCK_ROWS, BLOCK_GROUPS, GROUP // 2, 2)))
        place = row * GROUPS + group
        byte = place * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, None, :]
        tl.store(values + byte, (low | (high << 4)).to(tl.uint8), mask=inside)
        tl.store(value_scales + place, scale.to(tl.uint8, bitcast=True), mask=inside)


def quantize_nvfp4(
    source: torch.Tensor, values: torch.Tensor, value_scales: torch.Tensor, row_scales: torch.Tensor
) -> Launch:
    """Quantize rows into three dense outputs: FP4 values, e4m3 scales, and float32 row scales."""
    rows, width = source.shape
    block_width = min(_VALUES_AT_ONCE, next_power_of_2(width))
    block_rows = _VALUES_AT_ONCE // block_width
    arguments = dict(
        source=source,
        source_stride=source.stride(0),
        values=values,
        value_scales=value_scales,
        row_scales=row_scales,
        rows=rows,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_GROUPS=block_width // GROUP.value,
        num_warps=8,
    )
    return Launch(quantize_nvfp4_kernel, ceil_div(rows, block_rows), arguments)
