"""The dense GEMM, and the ordered sum that ends it when K is split."""

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import Operand, scale_offset
from sm12x_plugin.kernels.matmul import tile_product
from sm12x_plugin.kernels.pdl import await_previous, release_next


@triton.jit
def _finish(
    total: tl.tensor,
    out: tl.tensor,
    out_stride_t: tl.tensor,
    out_stride_g: tl.tensor,
    bias: tl.tensor,
    row_scale: tl.tensor,
    token: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    N: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    if bias is not None:
        total += tl.load(bias + group * N + column, mask=mask).to(tl.float32)
    if row_scale is not None:
        # Rounded first, to equal a multiplication of the output bit for bit.
        factor = tl.load(row_scale + token * GROUPS + group, mask=mask).to(tl.float32)
        total = total.to(out.dtype.element_ty).to(tl.float32) * factor
    tl.store(out + token * out_stride_t + group * out_stride_g + column, total, mask=mask)


@triton.jit(
    do_not_specialize=["tokens", "a_scale_stride_t", "a_scale_stride_g", "a_scale_stride_k"],
    do_not_specialize_on_alignment=["a_scales", "w_scales", "w_global_scale", "bias", "row_scale"],
)
def linear_kernel(
    a: tl.tensor,
    a_stride_t: tl.tensor,
    a_stride_g: tl.tensor,
    a_scales: tl.tensor,
    a_scale_stride_t: tl.tensor,
    a_scale_stride_g: tl.tensor,
    a_scale_stride_k: tl.tensor,
    a_global_scales: tl.tensor,
    w: tl.tensor,
    w_stride_g: tl.tensor,
    w_scales: tl.tensor,
    w_scale_stride_g: tl.tensor,
    w_scale_stride_n: tl.tensor,
    w_scale_stride_k: tl.tensor,
    w_global_scale: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    out_stride_t: tl.tensor,
    out_stride_g: tl.tensor,
    bias: tl.tensor,
    row_scale: tl.tensor,
    tokens: tl.tensor,
    W_STRIDE_N: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SWIZZLED: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    BAND: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute one tile of one group's output, over SPAN columns of K.

    If SPAN is not all of K, the tile goes to its own part of `partials`, [parts, T, GROUPS, N].
    LANES splits K inside the program instead: each token and weight row is stacked that many
    times, each copy takes its own share of K, and the products of like copies are summed.
    """
    PARTS: tl.constexpr = (K + SPAN - 1) // SPAN
    STRIPS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    release_next(PDL and PARTS > 1)
    part = tl.program_id(0) % PARTS
    # BAND tiles of tokens cross the columns together, and so find each other's weights in L2.
    within = tl.program_id(0) // PARTS % (BAND * STRIPS)
    band = tl.program_id(0) // (PARTS * BAND * STRIPS)
    group = (band % GROUPS).to(tl.int64)
    first_token = (band // GROUPS * BAND + within % BAND).to(tl.int64) * BLOCK_M
    first_row = within // BAND * BLOCK_N
    await_previous(PDL)
    if BAND > 1 and first_token >= tokens:
        return

    a_index, w_index = tl.arange(0, BLOCK_M * LANES), tl.arange(0, BLOCK_N * LANES)
    token, row = first_token + a_index // LANES, first_row + w_index // LANES
    a_lane, w_lane = 0, 0
    if LANES > 1:
        a_lane, w_lane = a_index % LANES, w_index % LANES
    w_scales += group * w_scale_stride_g
    if FORMAT == "fp8_block" and SCALE_ROWS % BLOCK_N == 0 and LANES == 1:
        scales = w_scales + first_row // SCALE_ROWS * w_scale_stride_n
        odd_scales = scales
    else:
        scales = w_scales + scale_offset(row, w_scale_stride_n, SCALE_ROWS, SWIZZLED)
        odd_scales = None
    w += group * w_stride_g + first_row.to(tl.int64) * W_STRIDE_N
    a_rows = a + token * a_stride_t + group * a_stride_g
    if a_scales is not None:
        a_scales += token * a_scale_stride_t + group * a_scale_stride_g
    if a_global_scales is not None:
        a_global_scales += token * GROUPS + group
    w_rows = w + w_index // LANES * W_STRIDE_N
    inside = (row < N) | (N % BLOCK_N == 0)
    live = token < tokens
    total = tile_product(
        Operand(a_rows, live, a_scales, a_scale_stride_k, None, a_lane, 0, a_global_scales),
        Operand(w_rows, inside, scales, w_scale_stride_k, odd_scales, w_lane),
        K, FORMAT, GROUP, BLOCK_K, UNROLL, STAGES, SCALED_MMA, WEIGHTS_FIRST,
        LANES, part * SPAN, SPAN,
    )  # fmt: skip
    if LANES > 1:
        total = tl.where(a_index[:, None] % LANES == w_index[None, :] % LANES, total, 0.0)
        total = tl.sum(tl.sum(tl.reshape(total, (BLOCK_M, LANES, BLOCK_N, LANES)), axis=3), axis=1)
    if w_global_scale is not None:
        total *= tl.load(w_global_scale)

    token = first_token + tl.arange(0, BLOCK_M)[:, None]
    row = first_row + tl.arange(0, BLOCK_N)[None, :]
    mask = (token < tokens) & ((row < N) | (N % BLOCK_N == 0))
    if PARTS > 1:
        offset = ((part.to(tl.int64) * tokens + token) * GROUPS + group) * N + row
        tl.store(partials + offset, total, mask=mask)
    else:
        _finish(
            total, out, out_stride_t, out_stride_g, bias, row_scale, token, group, row, mask,
            N, GROUPS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bias", "row_scale"])
def sum_parts_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    out_stride_t: tl.tensor,
    out_stride_g: tl.tensor,
    bias: tl.tensor,
    row_scale: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    GROUPS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum BLOCK columns of one output row, in the order of the parts."""
    BLOCKS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    mask = column < N
    total = tl.zeros((BLOCK,), tl.float32)
    await_previous(PDL)
    for part in tl.static_range(PARTS):
        first = (tokens.to(tl.int64) * part * GROUPS + row) * N
        total += tl.load(partials + first + column, mask=mask)
    row += tl.zeros((BLOCK,), tl.int64)
    _finish(
        total, out, out_stride_t, out_stride_g, bias, row_scale, row // GROUPS, row % GROUPS,
        column, mask, N, GROUPS,
    )  # fmt: skip
