"""The scaled FP8 tile product that every GEMM kernel is built on."""

import triton
import triton.language as tl


@triton.jit
def _load_scale(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load float32 or UE8M0 scales as float32."""
    scale = tl.load(pointers, mask=mask, other=0)
    if scale.dtype == tl.uint8:
        byte = scale.to(tl.int32)
        # The byte is a float32 exponent, but 0 means the subnormal 2 ** -127 and 255 NaN.
        bits = (byte << 23) | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)
        scale = bits.to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _load_weight_scales(
    scales: tl.tensor, odd_scales: tl.tensor, offset: tl.tensor, live: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if odd_scales is None:
        return _load_scale(scales + offset, live & inside)
    else:
        even, odd = _load_scale(scales + offset, inside), _load_scale(odd_scales + offset, inside)
        return tl.where(tl.arange(0, live.shape[0]) % 2 == 0, even, odd)


@triton.jit
def _load_tile(
    rows: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """BLOCK_K e4m3 values of each row, from column k on. A packed format would widen here."""
    column = (k + tl.zeros(rows.shape, tl.int32))[:, None] + tl.arange(0, BLOCK_K)[None, :]
    mask = live[:, None]
    if not EVEN_K:
        mask &= column < K
    return tl.load(rows[:, None] + column, mask=mask, other=0.0)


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
    Each row has one scale for every GROUP columns (GROUP >= BLOCK_K), or one in all if GROUP is
    None. `a_scales` and `w_scales` point at each row's first. Where all even weight rows share
    their scales and so do the odd, `w_scales` and `w_odd_scales` are two scalar pointers instead.

    SPAN, a whole number of loop steps, limits the sum to that many columns from `start`.
    With LANES > 1, a row sums only every LANES-th run of BLOCK_K columns, starting at its lane.
    WEIGHTS_FIRST makes the weights the MMA's left operand, whose right one may be 8 wide.
    """
    M: tl.constexpr = a_rows.shape[0]
    N: tl.constexpr = w_rows.shape[0]
    STEP: tl.constexpr = BLOCK_K * LANES
    LENGTH: tl.constexpr = K if SPAN is None else SPAN
    EVEN_K: tl.constexpr = K % LENGTH == 0 and LENGTH % (STEP * UNROLL) == 0
    if GROUP is None:
        a_scale = _load_scale(a_scales, a_live)
    acc = tl.zeros((N, M) if WEIGHTS_FIRST else (M, N), tl.float32)
    # Naming the stages here has Triton pipeline the scale loads too, not only the operands.
    for base in tl.range(0, LENGTH, STEP * UNROLL, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            a_k = start + base + part * STEP + a_lane * BLOCK_K
            w_k = start + base + part * STEP + w_lane * BLOCK_K
            a = _load_tile(a_rows, a_live, a_k, K, BLOCK_K, EVEN_K)
            w = _load_tile(w_rows, w_live, w_k, K, BLOCK_K, EVEN_K)
            if GROUP is None:
                acc = _dot(w, a, acc, SCALED_MMA) if WEIGHTS_FIRST else _dot(a, w, acc, SCALED_MMA)
            else:
                pointers = a_scales + a_k // GROUP * a_scale_stride
                a_scale = _load_scale(pointers, a_live & ((a_k < K) | EVEN_K))
                offset = w_k // GROUP * w_scale_stride
                inside = (w_k < K) | EVEN_K
                w_scale = _load_weight_scales(w_scales, w_odd_scales, offset, w_live, inside)
                if WEIGHTS_FIRST:
                    acc += _dot(w, a, None, SCALED_MMA) * (w_scale[:, None] * a_scale[None, :])
                else:
                    acc += _dot(a, w, None, SCALED_MMA) * (a_scale[:, None] * w_scale[None, :])
    if WEIGHTS_FIRST:
        acc = tl.trans(acc)
    if GROUP is None:
        # Loaded this late because channel scales would hold a quarter of the loop's registers.
        w_scale = _load_weight_scales(w_scales, w_odd_scales, 0, w_live, True)
        acc *= a_scale[:, None] * w_scale[None, :]
    return acc
