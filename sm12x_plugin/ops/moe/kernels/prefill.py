"""GEMMs in which a tile of up to BLOCK_M routes shares the reads of their expert's weights.

A large batch has its routes sorted first. A small one has `ids` in place of `order` and `bounds`,
and a program for each route, which ends at once unless that route is the first of a tile.
"""

import triton
import triton.language as tl

from sm12x_plugin.kernels.fp8_block import twin_products
from sm12x_plugin.kernels.loads import Operand, load_scale, rows_of, scale_offset, scales_of
from sm12x_plugin.kernels.matmul import tile_product
from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.ops.moe.kernels.activation import gate_and_up, gated_activation
from sm12x_plugin.ops.moe.kernels.dense import Product, programs_of, shared_down
from sm12x_plugin.ops.moe.kernels.routing import ROUTING_TENSORS, tile_of_route

_SIZES = ["routes", "num_ids", "num_experts"]
_UNALIGNED = [*ROUTING_TENSORS, "w_global_scales", "padding"]


@triton.jit
def _tile_and_strip(
    program: tl.tensor, strips: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a program's place. BAND tiles cross the columns together, sharing weights in L2."""
    band, within = program // (BAND * strips), program % (BAND * strips)
    return band * BAND + within % BAND, within // BAND


@triton.jit
def _locate_tile(
    tile: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    num_experts: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, its routes and their count, which is 0 past the last."""
    expert = tl.arange(0, BLOCK_E)
    start = tl.load(bounds + expert, mask=expert < num_experts, other=0)
    end = tl.load(bounds + expert + 1, mask=expert < num_experts, other=0)
    tiles = (end - start + BLOCK_M - 1) // BLOCK_M
    within = tile - (tl.cumsum(tiles) - tiles)
    start += within * BLOCK_M
    # At most one expert matches, so one reduction finds all three as fields of a word.
    packed = (start.to(tl.int64) << 32) | (expert << 16) | tl.minimum(end - start, BLOCK_M)
    found = tl.sum(tl.where((within >= 0) & (within < tiles), packed, 0))
    slot, count = tl.arange(0, BLOCK_M), (found & 0xFFFF).to(tl.int32)
    route = tl.load(order + (found >> 32).to(tl.int32) + slot, mask=slot < count, other=0)
    return (found >> 16) & 0xFFFF, route, count


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_UNALIGNED)
def prefill_gate_up_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    a_global_scales: tl.tensor,
    w: tl.tensor,
    w_stride_e: tl.tensor,
    w_scales: tl.tensor,
    w_scale_stride_e: tl.tensor,
    w_scale_stride_k: tl.tensor,
    w_global_scales: tl.tensor,
    out: tl.tensor,
    router_weights: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    routes: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    shared: Product,
    padding: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    ACTIVATION: tl.constexpr,
    UP_FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_E: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
    W_STRIDE_N: tl.constexpr,
    W_SCALE_STRIDE_N: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SWIZZLED: tl.constexpr,
    GLOBAL_STRIDES: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute BLOCK_N / 2 columns of h for one tile of routes.

    In the MoE block, the first programs finish its `shared` expert.
    """
    WIDTH: tl.constexpr = BLOCK_N // 2
    STRIPS: tl.constexpr = (INNER + WIDTH - 1) // WIDTH
    release_next(PDL and ids is None)
    await_previous(PDL)
    # The down product reads the ids before it waits, and a kernel of ours may have written them.
    release_next(PDL and ids is not None)
    program = tl.program_id(0)
    if padding is not None:  # Triton 3.6 cannot compare `shared` with None.
        if program < programs_of(shared, routes // TOP_K):
            shared_down(shared, program, routes // TOP_K, padding)
            return
        program -= programs_of(shared, routes // TOP_K)
    tile, strip = _tile_and_strip(program, STRIPS, BAND)
    first = strip * WIDTH
    if ids is None:
        expert, route, count = _locate_tile(tile, order, bounds, num_experts, BLOCK_M, BLOCK_E)
    else:
        expert, route, count = tile_of_route(
            tile, routes, ids, expert_map, num_ids, num_experts, BLOCK_M
        )
    if count == 0:
        return
    live = tl.arange(0, BLOCK_M) < count
    token = (route // TOP_K).to(tl.int64)

    if a_scales is not None:
        a_scales = scales_of(a_scales, token, HIDDEN, GROUP)
    if a_global_scales is not None:
        a_global_scales += token
    x = Operand(rows_of(a, token, HIDDEN), live, a_scales, global_scales=a_global_scales)
    w += expert * w_stride_e + first.to(tl.int64) * W_STRIDE_N
    w_scales += expert * w_scale_stride_e
    if SCALE_ROWS >= 2 * INNER or (SCALE_ROWS % WIDTH == 0 and INNER % WIDTH == 0):
        scales = w_scales + first // SCALE_ROWS * W_SCALE_STRIDE_N
        up_scales = w_scales + (first + INNER) // SCALE_ROWS * W_SCALE_STRIDE_N
    else:
        up_scales = None
    if FORMAT == "fp8_block" and BLOCK_M > 64 and GROUP == BLOCK_K and up_scales is not None:
        row = tl.arange(0, WIDTH)
        inside = (first + row < INNER) | (INNER % WIDTH == 0)
        gate, up = twin_products(
            x,
            Operand(w + row * W_STRIDE_N, inside, scales, w_scale_stride_k),
            Operand(w + (row + INNER) * W_STRIDE_N, inside, up_scales, w_scale_stride_k),
            HIDDEN, GROUP, SCALED_MMA,
        )  # fmt: skip
    else:
        # Gate and up rows alternate, so one accumulator leaves each pair in one thread.
        pair = tl.arange(0, BLOCK_N) // 2
        row = pair + tl.arange(0, BLOCK_N) % 2 * INNER
        inside = (first + pair < INNER) | (INNER % WIDTH == 0)
        if up_scales is None:
            scales = w_scales + scale_offset(first + row, W_SCALE_STRIDE_N, SCALE_ROWS, SWIZZLED)
        product = tile_product(
            x,
            Operand(w + row * W_STRIDE_N, inside, scales, w_scale_stride_k, up_scales),
            HIDDEN, FORMAT, GROUP, BLOCK_K, UNROLL, STAGES, SCALED_MMA, WEIGHTS_FIRST,
        )  # fmt: skip
        gate, up = tl.split(tl.reshape(product, (BLOCK_M, WIDTH, 2)))
    gate, up = gate_and_up(gate, up, w_global_scales, expert, GLOBAL_STRIDES, UP_FIRST)
    if router_weights is not None:
        weight = tl.load(router_weights + route, mask=live, other=0.0).to(tl.float32)[:, None]
        gate, up = gate * weight, up * weight
    h = gated_activation(gate, up, limit, alpha, beta, ACTIVATION, out.dtype.element_ty)
    column = first + tl.arange(0, WIDTH)[None, :]
    pointers = out + route.to(tl.int64)[:, None] * INNER + column
    tl.store(pointers, h, mask=live[:, None] & (column < INNER))


@triton.jit(do_not_specialize=[*_SIZES, "strips"], do_not_specialize_on_alignment=_UNALIGNED)
def prefill_down_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    a_global_scales: tl.tensor,
    w: tl.tensor,
    w_stride_e: tl.tensor,
    w_scales: tl.tensor,
    w_scale_stride_e: tl.tensor,
    w_scale_stride_k: tl.tensor,
    w_global_scales: tl.tensor,
    out: tl.tensor,
    router_weights: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    routes: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    slab_start: tl.tensor,
    slab_width: tl.tensor,
    strips: tl.tensor,
    FLATTENED: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_E: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
    W_STRIDE_N: tl.constexpr,
    W_SCALE_STRIDE_N: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SWIZZLED: tl.constexpr,
    GLOBAL_STRIDES: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute one tile of routes' weighted outputs, in one of the `strips` of a slab's columns.

    Unless FLATTENED, a strip is one block of BLOCK_N columns. A sharded K is only a few steps
    long, so the loop over blocks is flattened with it, and the pipeline stays full between them.
    """
    ONE_SCALE: tl.constexpr = SCALE_ROWS % BLOCK_N == 0
    TALL: tl.constexpr = FORMAT == "fp8_block" and BLOCK_M > 64 and GROUP == BLOCK_K
    TWINS: tl.constexpr = TALL and ONE_SCALE and not FLATTENED
    WIDTH: tl.constexpr = BLOCK_N // 2 if TWINS else BLOCK_N
    release_next(PDL)
    tile, strip = _tile_and_strip(tl.program_id(0), strips, BAND)
    if ids is None:
        await_previous(PDL)
        expert, route, count = _locate_tile(tile, order, bounds, num_experts, BLOCK_M, BLOCK_E)
    else:
        expert, route, count = tile_of_route(
            tile, routes, ids, expert_map, num_ids, num_experts, BLOCK_M
        )
        # Some program has to wait, or this launch could end before the last one.
        if (count > 0) | (tile == 0):
            await_previous(PDL)
    if count == 0:
        return
    live, route = tl.arange(0, BLOCK_M) < count, route.to(tl.int64)
    weight = tl.full((BLOCK_M,), 1.0, tl.float32)
    if router_weights is not None:
        weight = tl.load(router_weights + route, mask=live, other=0.0).to(tl.float32)
    if w_global_scales is not None:
        weight *= tl.load(w_global_scales + expert * GLOBAL_STRIDES[0])

    # A row's scale is read once for a whole sweep.
    if a_global_scales is not None:
        weight *= load_scale(a_global_scales + route, live)
    if FORMAT == "fp8_row":
        weight *= load_scale(a_scales + route, live)
        a_scales = None
    elif a_scales is not None:
        a_scales = scales_of(a_scales, route, INNER, GROUP)
    h = Operand(rows_of(a, route, INNER), live, a_scales)
    w_rows = w + expert * w_stride_e + tl.arange(0, WIDTH) * W_STRIDE_N
    w_scales += expert * w_scale_stride_e
    out += route[:, None] * slab_width - slab_start
    blocks = tl.cdiv(tl.minimum(slab_width, HIDDEN - slab_start), BLOCK_N)
    first_block = strip * blocks // strips if FLATTENED else strip
    sweep = (strip + 1) * blocks // strips - first_block if FLATTENED else 1
    for step in tl.range(sweep, flatten=True, num_stages=STAGES):
        first = slab_start + (first_block + step) * BLOCK_N
        row = first + tl.arange(0, WIDTH)
        inside = (row < HIDDEN) | (HIDDEN % BLOCK_N == 0)
        skip = first.to(tl.int64) * W_STRIDE_N
        if ONE_SCALE:
            scales = w_scales + first // SCALE_ROWS * W_SCALE_STRIDE_N
            odd_scales = scales
        else:
            scales = w_scales + scale_offset(row, W_SCALE_STRIDE_N, SCALE_ROWS, SWIZZLED)
            odd_scales = None
        w2 = Operand(w_rows, inside, scales, w_scale_stride_k, odd_scales, skip=skip)
        if TWINS:
            twin_inside = (row + WIDTH < HIDDEN) | (HIDDEN % BLOCK_N == 0)
            twin_rows = w_rows + WIDTH * W_STRIDE_N
            twin = Operand(twin_rows, twin_inside, scales, w_scale_stride_k, skip=skip)
            product, twin_product = twin_products(h, w2, twin, INNER, GROUP, SCALED_MMA)
            mask = live[:, None] & twin_inside[None, :]
            tl.store(out + WIDTH + row[None, :], twin_product * weight[:, None], mask)
        else:
            product = tile_product(
                h, w2, INNER, FORMAT, GROUP, BLOCK_K, UNROLL, STAGES, SCALED_MMA, WEIGHTS_FIRST,
                FLATTENED=FLATTENED,
            )  # fmt: skip
        tl.store(out + row[None, :], product * weight[:, None], live[:, None] & inside[None, :])
