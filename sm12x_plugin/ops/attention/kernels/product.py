"""The product of a few tokens in bfloat16 with a tile of weights, in any of their formats."""

from typing import NamedTuple

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import load_block_scale
from sm12x_plugin.ops.attention import spec

_BLOCK, _MX_GROUP = tl.constexpr(spec.BLOCK), tl.constexpr(spec.BLOCK // 4)


class Weights(NamedTuple):
    """A matrix, with its scales and their strides if it is in FP8."""

    start: tl.tensor
    scales: tl.tensor = None
    column_stride: tl.tensor = None
    # From one block of rows to the next. In MXFP8, also between runs of 32 rows and between rows.
    block_stride: tl.tensor = None
    run_stride: tl.tensor = None
    row_stride: tl.tensor = None


@triton.jit
def _in_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Cut a tile's columns into a batch of tiles. Triton shares a batch out among the warps."""
    if PARTS > 1:
        tile = tl.reshape(tile, (tile.shape[0], PARTS, tile.shape[1] // PARTS))
        tile = tl.permute(tile, (1, 0, 2))
    return tile


@triton.jit
def product(
    inputs: tl.tensor,
    live: tl.tensor,
    w: Weights,
    row: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    first: tl.tensor = 0,
) -> tl.tensor:
    """Return the [tokens, rows] products with the tokens that `inputs` point to.

    A step takes BLOCKS blocks of K. If those are several, each warp multiplies its own columns, and
    MXFP8's groups are always multiplied apart. FP8 rows lie in the same block as row `first`.
    """
    IS_MX: tl.constexpr = w.row_stride is not None
    GROUP: tl.constexpr = _MX_GROUP if IS_MX else _BLOCK
    PARTS: tl.constexpr = max(BLOCKS * _BLOCK // GROUP, WARPS if BLOCKS > 1 else 1)
    column, part = tl.arange(0, BLOCKS * _BLOCK)[None, :], 0
    weights, inputs = w.start + row[:, None] * K + column, inputs[:, None] + column
    total = tl.zeros((row.shape[0], live.shape[0]), tl.float32)
    if PARTS > 1:
        part = tl.arange(0, PARTS)[:, None, None]
        total = tl.zeros((PARTS, row.shape[0], live.shape[0]), tl.float32)
    if w.scales is not None:
        scales = w.scales + first // _BLOCK * w.block_stride
    if IS_MX:
        scales += (row % _BLOCK // 32 * w.run_stride + row % 32 * w.row_stride)[None, :, None]
    for block in tl.range(0, K // _BLOCK, BLOCKS, num_stages=STAGES):
        left = _in_parts(tl.load(weights + block * _BLOCK), PARTS)
        right = tl.load(inputs + block * _BLOCK, mask=live[:, None], other=0.0)
        right = tl.trans(_in_parts(right, PARTS))
        if w.scales is None:
            total = tl.dot(left, right, total)
        else:
            group = block * (_BLOCK // GROUP) + part * (BLOCKS * _BLOCK // PARTS) // GROUP
            # The conversion to bfloat16 is slow but by way of float32.
            sums = tl.dot(left.to(tl.float32).to(tl.bfloat16), right)
            total += sums * load_block_scale(scales, w.column_stride, group, True)
    if PARTS > 1:
        total = tl.sum(total, axis=0)
    return tl.trans(total)
