"""The scaled FP8 tile product that every GEMM kernel is built on."""

import triton
import triton.language as tl

from sm12x_plugin.common import microscale
from sm12x_plugin.common.mxfp4 import WIDENED_TOO_SMALL_BY
from sm12x_plugin.common.tiles import load_scale, load_tile


@triton.jit
def _load_weight_scales(
    scales: tl.tensor, odd_scales: tl.tensor, offset: tl.tensor, live: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if odd_scales is None:
        return load_scale(scales + offset, live & inside)
    else:
        even, odd = load_scale(scales + offset, inside), load_scale(odd_scales + offset, inside)
        return tl.where(tl.arange(0, live.shape[0]) % 2 == 0, even, odd)


@triton.jit
def _dot(lhs: tl.tensor, rhs: tl.tensor, acc: tl.tensor, SCALED_MMA: tl.constexpr) -> tl.tensor:
    """acc + lhs @ rhs.T"""
    if SCALED_MMA:
        ONE: tl.constexpr = 127
        lhs_scale = tl.full((lhs.shape[0], lhs.shape[1] // 32), ONE, tl.uint8)
        rhs_scale = tl.full((rhs.shape[0], rhs.shape[1] // 32), ONE, tl.uint8)
        return tl.dot_scaled(lhs, lhs_scale, "e4m3", tl.trans(rhs), rhs_scale, "e4m3", acc)
    else:
        # Hopper alone sums FP8 products in fewer bits than float32 has. Flushing them after
        # every MMA is nearly free in a tile so narrow that it waits on memory.
        FLUSH: tl.constexpr = 32 if rhs.shape[0] <= 16 else None
        return tl.dot(lhs, tl.trans(rhs), acc, max_num_imprecise_acc=FLUSH)


@triton.jit
def tile_product(
    a_rows: tl.tensor,
    a_live: tl.tensor,
    a_scales: tl.tensor,
    w_rows: tl.tensor,
    w_live: tl.tensor,
    w_scales: tl.tensor,
    w_odd_scales: tl.tensor,
    w_scale_stride: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
    a_lane: tl.tensor = 0,
    w_lane: tl.tensor = 0,
    LANES: tl.constexpr = 1,
    a_scale_stride: tl.tensor = 1,
    start: tl.tensor = 0,
    SPAN: tl.constexpr = None,
) -> tl.tensor:
    """The [M, N] float32 products of M activation rows with N weight rows, scales applied.

    `a_rows` and `w_rows` point at rows of K values; those that are not live are not read.
    Each row has one scale for every GROUP columns, or one in all if GROUP is None. `a_scales`
    and `w_scales` point at each row's first. Where all even weight rows share their scales and
    so do the odd, `w_scales` and `w_odd_scales` are two scalar pointers instead. A GROUP under
    BLOCK_K means MX operands, whose activation scales lie in aligned, contiguous rows.

    SPAN, a whole number of loop steps, limits the sum to that many columns from `start`.
    With LANES > 1, a row sums only every LANES-th run of BLOCK_K columns, starting at its lane.
    WEIGHTS_FIRST makes the weights the MMA's left operand, whose right one may be 8 wide.
    """
    M: tl.constexpr = a_rows.shape[0]
    N: tl.constexpr = w_rows.shape[0]
    STEP: tl.constexpr = BLOCK_K * LANES
    LENGTH: tl.constexpr = K if SPAN is None else SPAN
    EVEN_K: tl.constexpr = K % LENGTH == 0 and LENGTH % (STEP * UNROLL) == 0
    MX: tl.constexpr = GROUP is not None and GROUP < BLOCK_K
    if MX and K % (4 * GROUP) == 0:
        a_scales = a_scales.to(tl.pointer_type(tl.int32))
    if GROUP is None:
        a_scale = load_scale(a_scales, a_live)
    if MX and not SCALED_MMA:
        acc = tl.zeros((N, M, BLOCK_K // GROUP), tl.float32)
    else:
        acc = tl.zeros((N, M) if WEIGHTS_FIRST else (M, N), tl.float32)
    # Naming the stages here has Triton pipeline the scale loads too, not only the operands.
    for base in tl.range(0, LENGTH, STEP * UNROLL, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            a_k = start + base + part * STEP + a_lane * BLOCK_K
            w_k = start + base + part * STEP + w_lane * BLOCK_K
            if MX:
                a = microscale.load_activations(a_rows, a_live, a_k, K, BLOCK_K, EVEN_K, SCALED_MMA)
            else:
                a = load_tile(a_rows, a_live, a_k, K, BLOCK_K, EVEN_K)
            w = load_tile(w_rows, w_live, w_k, K, BLOCK_K, EVEN_K)
            if GROUP is None:
                acc = _dot(w, a, acc, SCALED_MMA) if WEIGHTS_FIRST else _dot(a, w, acc, SCALED_MMA)
            elif MX:
                a_scale = microscale.load_scales(a_scales, a_live, a_k, K, BLOCK_K, EVEN_K)
                w_scale = microscale.load_scales(
                    w_scales, w_live, w_k, K, BLOCK_K, EVEN_K, w_scale_stride
                )
                acc = microscale.accumulate(acc, a, a_scale, w, w_scale, SCALED_MMA, WEIGHTS_FIRST)
            else:
                pointers = a_scales + a_k // GROUP * a_scale_stride
                a_scale = load_scale(pointers, a_live & ((a_k < K) | EVEN_K))
                offset = w_k // GROUP * w_scale_stride
                inside = (w_k < K) | EVEN_K
                w_scale = _load_weight_scales(w_scales, w_odd_scales, offset, w_live, inside)
                if WEIGHTS_FIRST:
                    acc += _dot(w, a, None, SCALED_MMA) * (w_scale[:, None] * a_scale[None, :])
                else:
                    acc += _dot(a, w, None, SCALED_MMA) * (a_scale[:, None] * w_scale[None, :])
    if MX and not SCALED_MMA:
        acc = tl.sum(acc, axis=2)
    if WEIGHTS_FIRST:
        acc = tl.trans(acc)
    if w_rows.dtype.element_ty == tl.uint8:
        acc *= WIDENED_TOO_SMALL_BY
    if GROUP is None:
        # Loaded this late because channel scales would hold a quarter of the loop's registers.
        w_scale = _load_weight_scales(w_scales, w_odd_scales, 0, w_live, True)
        acc *= a_scale[:, None] * w_scale[None, :]
    return acc
