"""The scaled FP8 tile products that every GEMM kernel is built on."""

from typing import NamedTuple

import triton
import triton.language as tl

from sm12x_plugin.kernels import mxfp8
from sm12x_plugin.kernels.loads import as_float, load_scale, load_tile
from sm12x_plugin.kernels.mxfp4 import WIDENED_TOO_SMALL_BY
from sm12x_plugin.kernels.pdl import await_previous


class Operand(NamedTuple):
    """Rows of K values, each with one scale for every GROUP columns, or one if GROUP is None.

    A GROUP under BLOCK_K means MX operands, whose activation scales lie in aligned rows.
    """

    rows: tl.tensor
    # The other rows are not read.
    live: tl.tensor
    # Each row's first. If GROUP is None, the caller may keep the activations' to apply itself.
    scales: tl.tensor
    scale_stride: tl.tensor = 1
    # Where all even weight rows share their scales and so do the odd, this and `scales` are two
    # scalar pointers instead.
    odd_scales: tl.tensor = None
    # With LANES > 1, a row sums only every LANES-th run of BLOCK_K columns, starting at this one.
    lane: tl.tensor = 0
    # Bytes to add to every row of weights. A flattened loop then carries one number from step to
    # step. A pointer for each row costs registers, and on Triton 3.6 the pipelining of the loads.
    skip: tl.tensor = 0


@triton.jit
def _load_block_scale(
    scales: tl.tensor, stride: tl.tensor, group: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Words hold the UE8M0 scales of four groups each."""
    if scales.dtype.element_ty == tl.int32:
        word = tl.load(scales + group // 4 * stride, mask=mask, other=0)
        return as_float((word >> group % 4 * 8).to(tl.uint8))
    else:
        return load_scale(scales + group * stride, mask)


@triton.jit
def _load_weight_scales(w: Operand, group: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if w.odd_scales is None:
        return _load_block_scale(w.scales, w.scale_stride, group, w.live & inside)
    else:
        even = _load_block_scale(w.scales, w.scale_stride, group, inside)
        odd = _load_block_scale(w.odd_scales, w.scale_stride, group, inside)
        return tl.where(tl.arange(0, w.live.shape[0]) % 2 == 0, even, odd)


@triton.jit
def _load_activations(
    a: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SCALED_MMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One step's values, and their scales if those change along K."""
    k = k + a.lane * BLOCK_K
    if GROUP is None:
        return load_tile(a.rows, a.live, k, K, BLOCK_K, EVEN_K), 1.0
    elif GROUP < BLOCK_K:
        values = mxfp8.load_activations(a.rows, a.live, k, K, BLOCK_K, EVEN_K, SCALED_MMA)
        scales = a.scales.to(tl.pointer_type(tl.int32)) if K % (4 * GROUP) == 0 else a.scales
        return values, mxfp8.load_scales(scales, a.live, k, K, BLOCK_K, EVEN_K)
    else:
        values = load_tile(a.rows, a.live, k, K, BLOCK_K, EVEN_K)
        pointers = a.scales + k // GROUP * a.scale_stride
        return values, load_scale(pointers, a.live & ((k < K) | EVEN_K))


@triton.jit
def _load_weights(
    w: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k = k + w.lane * BLOCK_K
    values = load_tile(w.rows, w.live, k, K, BLOCK_K, EVEN_K, w.skip)
    if GROUP is None:
        return values, 1.0
    elif GROUP < BLOCK_K:
        scales = mxfp8.load_scales(w.scales, w.live, k, K, BLOCK_K, EVEN_K, w.scale_stride)
        return values, scales
    else:
        return values, _load_weight_scales(w, k // GROUP, (k < K) | EVEN_K)


@triton.jit
def _load_step_scales(
    a: Operand,
    w: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Both operands' block scales, for each part of a loop step that may lie past K."""
    scales: tl.tuple = ()
    for part in tl.static_range(UNROLL):
        a_k, w_k = k + (part * LANES + a.lane) * BLOCK_K, k + (part * LANES + w.lane) * BLOCK_K
        a_scale = load_scale(a.scales + a_k // GROUP * a.scale_stride, a.live & (a_k < K))
        scales += ((a_scale, _load_weight_scales(w, w_k // GROUP, w_k < K)),)
    return scales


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
def _accumulate(
    acc: tl.tensor,
    activations: tl.tuple,
    weights: tl.tuple,
    GROUP: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    a, a_scale = activations
    w, w_scale = weights
    if GROUP is None:
        return _dot(w, a, acc, SCALED_MMA) if WEIGHTS_FIRST else _dot(a, w, acc, SCALED_MMA)
    elif w.shape[1] > GROUP:
        return mxfp8.accumulate(acc, a, a_scale, w, w_scale, SCALED_MMA, WEIGHTS_FIRST)
    elif WEIGHTS_FIRST:
        return acc + _dot(w, a, None, SCALED_MMA) * (w_scale[:, None] * a_scale[None, :])
    else:
        return acc + _dot(a, w, None, SCALED_MMA) * (a_scale[:, None] * w_scale[None, :])


@triton.jit
def tile_product(
    a: Operand,
    w: Operand,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
    LANES: tl.constexpr = 1,
    start: tl.tensor = 0,
    SPAN: tl.constexpr = None,
    PDL_WAIT: tl.constexpr = False,
    EARLY: tl.constexpr = 0,
    FLATTENED: tl.constexpr = False,
    PREFETCH_SCALES: tl.constexpr = False,
) -> tl.tensor:
    """The [M, N] float32 products of M activation rows with N weight rows, scales applied.

    WEIGHTS_FIRST makes the weights the MMA's left operand, whose right one may be 8 wide.
    SPAN, a whole number of loop steps, limits the sum to that many columns from `start`.
    AWAIT waits for the previous launch, once the weights of EARLY loop steps are on their way.
    SWEPT says that the caller flattens the loop into one of its own.
    BRIEF says that an SM runs many short programs. Their block scales then go a step ahead in
    registers, which takes less time than the pipeline's way through shared memory.
    """
    M: tl.constexpr = a.rows.shape[0]
    N: tl.constexpr = w.rows.shape[0]
    STEP: tl.constexpr = BLOCK_K * LANES
    LENGTH: tl.constexpr = K if SPAN is None else SPAN
    EVEN_K: tl.constexpr = K % LENGTH == 0 and LENGTH % (STEP * UNROLL) == 0
    HEAD: tl.constexpr = min(EARLY * UNROLL, (LENGTH + STEP - 1) // STEP)
    # In a wide tile, channel scales would hold a quarter of the loop's registers.
    SCALES_FIRST: tl.constexpr = WEIGHTS_FIRST and not FLATTENED
    BY_GROUP: tl.constexpr = GROUP is not None and GROUP < BLOCK_K and not SCALED_MMA
    if BY_GROUP:
        acc = tl.zeros((N, M, BLOCK_K // GROUP), tl.float32)
    else:
        acc = tl.zeros((N, M) if WEIGHTS_FIRST else (M, N), tl.float32)

    a_head: tl.tuple = ()
    w_head: tl.tuple = ()
    for part in tl.static_range(HEAD):
        w_head += (_load_weights(w, start + part * STEP, K, GROUP, BLOCK_K, EVEN_K),)
    if GROUP is None and SCALES_FIRST:
        w_scale = _load_weight_scales(w, 0, True)
    elif GROUP is None and FLATTENED:
        w_scale = tl.zeros((N,), tl.float32)
    await_previous(PDL_WAIT)
    if GROUP is None and a.scales is not None:
        a_scale = load_scale(a.scales, a.live)[:, None]
    else:
        a_scale = 1.0
    for part in tl.static_range(HEAD):
        k = start + part * STEP
        a_head += (_load_activations(a, k, K, GROUP, BLOCK_K, EVEN_K, SCALED_MMA),)

    AHEAD: tl.constexpr = PREFETCH_SCALES and GROUP is not None and GROUP >= BLOCK_K
    STEP_GROUP: tl.constexpr = None if AHEAD else GROUP
    if AHEAD:
        ahead = _load_step_scales(a, w, start + HEAD * STEP, K, GROUP, BLOCK_K, LANES, UNROLL)
    # Naming the stages here has Triton pipeline the scale loads too, not only the operands.
    for base in tl.range(HEAD * STEP, LENGTH, STEP * UNROLL, num_stages=None if AHEAD else STAGES):
        if AHEAD:
            scales, following = ahead, start + base + STEP * UNROLL
            ahead = _load_step_scales(a, w, following, K, GROUP, BLOCK_K, LANES, UNROLL)
        for part in tl.static_range(UNROLL):
            column = start + base + part * STEP
            a_tile = _load_activations(a, column, K, STEP_GROUP, BLOCK_K, EVEN_K, SCALED_MMA)
            w_tile = _load_weights(w, column, K, STEP_GROUP, BLOCK_K, EVEN_K)
            if AHEAD:
                a_tile, w_tile = (a_tile[0], scales[part][0]), (w_tile[0], scales[part][1])
            acc = _accumulate(acc, a_tile, w_tile, GROUP, SCALED_MMA, WEIGHTS_FIRST)
        if GROUP is None and FLATTENED:
            # Only here is it pipelined; after the loop, each block of a sweep would wait for it.
            w_scale = _load_weight_scales(w, 0, True)
    for part in tl.static_range(HEAD):
        acc = _accumulate(acc, a_head[part], w_head[part], GROUP, SCALED_MMA, WEIGHTS_FIRST)

    if BY_GROUP:
        acc = tl.sum(acc, axis=2)
    if WEIGHTS_FIRST:
        acc = tl.trans(acc)
    if w.rows.dtype.element_ty == tl.uint8:
        acc *= WIDENED_TOO_SMALL_BY
    if GROUP is None:
        if not SCALES_FIRST and not FLATTENED:
            w_scale = _load_weight_scales(w, 0, True)
        acc *= a_scale * w_scale[None, :]
    return acc


@triton.jit
def twin_products(
    a: Operand,
    w: Operand,
    twin: Operand,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SCALED_MMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`tile_product` for two tiles of weights, each within one row of scale blocks.

    A group's sum waits in registers of its own to be scaled. The two take turns with those, which
    leaves room for twice the activation rows. The `scales` of both are scalar pointers.
    """
    EVEN_K: tl.constexpr = K % GROUP == 0
    LAST: tl.constexpr = (K - 1) // GROUP
    acc = tl.zeros((a.rows.shape[0], w.rows.shape[0]), tl.float32)
    twin_acc = acc
    scales = _load_twin_scales(a, w, twin, 0)
    for group in range(LAST + 1):
        a_tile = load_tile(a.rows, a.live, group * GROUP, K, GROUP, EVEN_K)
        w_tile = load_tile(w.rows, w.live, group * GROUP, K, GROUP, EVEN_K, w.skip)
        twin_tile = load_tile(twin.rows, twin.live, group * GROUP, K, GROUP, EVEN_K, twin.skip)
        a_scale, w_scale, twin_scale = scales
        # A step ahead in registers, which is faster than the pipeline's way through shared memory.
        scales = _load_twin_scales(a, w, twin, tl.minimum(group + 1, LAST))
        acc += _dot(a_tile, w_tile, None, SCALED_MMA) * (a_scale * w_scale)[:, None]
        twin_acc += _dot(a_tile, twin_tile, None, SCALED_MMA) * (a_scale * twin_scale)[:, None]
    return acc, twin_acc


@triton.jit
def _load_twin_scales(
    a: Operand, w: Operand, twin: Operand, group: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        load_scale(a.scales + group * a.scale_stride, a.live),
        load_scale(w.scales + group * w.scale_stride, True),
        load_scale(twin.scales + group * twin.scale_stride, True),
    )
