"""GEMMs for a few tokens, which multiply an expert's weights once for each of its routes.

One activation row would leave most of an MMA's columns empty. These kernels fill them with
other work, stack the weight rows that go with each column, and keep the diagonal blocks of the
product. That gives a split along K, or the sum over a token's routes, inside one program.
"""

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import Operand, scale_offset, scales_of
from sm12x_plugin.kernels.matmul import tile_product
from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.ops.moe.kernels.activation import gate_and_up, gated_activation
from sm12x_plugin.ops.moe.kernels.dense import Product, programs_of, shared_down
from sm12x_plugin.ops.moe.kernels.routing import ROUTING_TENSORS, local_expert

_jit = triton.jit(
    do_not_specialize=["tokens", "num_ids", "num_experts"],
    do_not_specialize_on_alignment=[*ROUTING_TENSORS, "w_global_scales", "padding"],
)


@triton.jit
def _diagonal(product: tl.tensor, partner: tl.tensor) -> tl.tensor:
    """Return product[partner[n], n] for each weight row n."""
    paired = tl.arange(0, product.shape[0])[:, None] == partner[None, :]
    return tl.sum(tl.where(paired, product, 0.0), axis=0)


@_jit
def decode_gate_up_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    w: tl.tensor,
    w_stride_e: tl.tensor,
    w_scales: tl.tensor,
    w_scale_stride_e: tl.tensor,
    w_scale_stride_k: tl.tensor,
    w_global_scales: tl.tensor,
    out: tl.tensor,
    router_weights: tl.tensor,
    tokens: tl.tensor,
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
    DOWN_IS_EARLY: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute BLOCK_N / 2 columns of one route's h, with K dealt out over BLOCK_M lanes.

    In the MoE block, the first programs finish its `shared` expert.
    """
    WIDTH: tl.constexpr = BLOCK_N // 2
    program = tl.program_id(0)
    if padding is not None:  # Triton 3.6 cannot compare `shared` with None.
        await_previous(PDL)  # The block's ids, too, come from an earlier launch.
        if program < programs_of(shared, tokens):
            release_next(PDL)
            shared_down(shared, program, tokens, padding)
            return
        program -= programs_of(shared, tokens)
    # Routes vary fastest, so that two which do share an expert meet in L2.
    routes = tokens * TOP_K
    route, first = program % routes, program // routes * WIDTH
    expert = local_expert(ids, route, True, expert_map, num_ids, num_experts).to(tl.int64)
    await_previous(PDL and padding is None)
    # Waiting programs crowd this kernel's out, which pays only if they read weights meanwhile.
    release_next(PDL and DOWN_IS_EARLY)
    if expert < 0:
        return

    stacked = tl.arange(0, BLOCK_N * BLOCK_M)
    lane = stacked % BLOCK_M
    column = first + stacked // BLOCK_M % WIDTH
    row = column + stacked // (BLOCK_M * WIDTH) * INNER
    inside = (column < INNER) | (INNER % WIDTH == 0)
    w_rows = w + expert * w_stride_e + row.to(tl.int64) * W_STRIDE_N
    scales = (
        w_scales
        + expert * w_scale_stride_e
        + scale_offset(row, W_SCALE_STRIDE_N, SCALE_ROWS, SWIZZLED)
    )
    token = route // TOP_K + tl.zeros((BLOCK_M,), tl.int32)
    live = tl.full((BLOCK_M,), True, tl.int1)
    if a_scales is not None:
        a_scales = scales_of(a_scales, token, HIDDEN, GROUP)
    product = tile_product(
        Operand(a + token * HIDDEN, live, a_scales, lane=tl.arange(0, BLOCK_M)),
        Operand(w_rows, inside, scales, w_scale_stride_k, lane=lane),
        HIDDEN, FORMAT, GROUP, BLOCK_K, UNROLL, STAGES, SCALED_MMA,
        WEIGHTS_FIRST=True, LANES=BLOCK_M,
    )  # fmt: skip
    release_next(PDL and not DOWN_IS_EARLY)

    sums = tl.sum(tl.reshape(_diagonal(product, lane), (2, WIDTH, BLOCK_M)), axis=2)
    gate, up = tl.split(tl.trans(sums))
    gate, up = gate_and_up(gate, up, w_global_scales, expert, GLOBAL_STRIDES, UP_FIRST)
    if router_weights is not None:
        weight = tl.load(router_weights + route).to(tl.float32)
        gate, up = gate * weight, up * weight
    h = gated_activation(gate, up, limit, alpha, beta, ACTIVATION, out.dtype.element_ty)
    column = first + tl.arange(0, WIDTH)
    tl.store(out + route * INNER + column, h, mask=column < INNER)


@_jit
def decode_down_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    w: tl.tensor,
    w_stride_e: tl.tensor,
    w_scales: tl.tensor,
    w_scale_stride_e: tl.tensor,
    w_scale_stride_k: tl.tensor,
    w_global_scales: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    output_scale: tl.tensor,
    addend: tl.tensor,
    router_weights: tl.tensor,
    tokens: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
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
    EARLY: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute BLOCK_N columns of a token's output, summed over its routes (SLOTS <= BLOCK_M)."""
    token = tl.program_id(0) % tokens
    first = tl.program_id(0) // tokens * BLOCK_N
    stacked = tl.arange(0, SLOTS * BLOCK_N)
    slot = stacked // BLOCK_N
    row = first + stacked % BLOCK_N
    route = token * TOP_K + slot
    expert = local_expert(ids, route, slot < TOP_K, expert_map, num_ids, num_experts).to(tl.int64)
    live = (expert >= 0) & (row < HIDDEN)
    weight = 1.0
    if router_weights is not None:
        weight = tl.load(router_weights + route, mask=live, other=0.0).to(tl.float32)
    if w_global_scales is not None:
        weight *= tl.load(w_global_scales + expert * GLOBAL_STRIDES[0], mask=live, other=0.0)

    # A dead route's row of `a` holds anything, but reaches no diagonal block except its own.
    a_row = token * TOP_K + tl.arange(0, BLOCK_M)
    w_rows = w + expert * w_stride_e + row.to(tl.int64) * W_STRIDE_N
    scales = (
        w_scales
        + expert * w_scale_stride_e
        + scale_offset(row, W_SCALE_STRIDE_N, SCALE_ROWS, SWIZZLED)
    )
    if a_scales is not None:
        a_scales = scales_of(a_scales, a_row, INNER, GROUP)
    product = tile_product(
        Operand(a + a_row * INNER, tl.arange(0, BLOCK_M) < TOP_K, a_scales),
        Operand(w_rows, live, scales, w_scale_stride_k),
        INNER, FORMAT, GROUP, BLOCK_K, UNROLL, STAGES, SCALED_MMA,
        WEIGHTS_FIRST=True, PDL_WAIT=PDL, EARLY=EARLY, PREFETCH_SCALES=True,
    )  # fmt: skip
    # Rounded as the prefill path must round it, so that both give the same numbers.
    weighted = (_diagonal(product, slot) * weight).to(out.dtype.element_ty).to(tl.float32)
    total = tl.sum(tl.reshape(tl.where(live, weighted, 0.0), (SLOTS, BLOCK_N)), axis=0)
    if output_scale is not None:
        total *= output_scale
    column = first + tl.arange(0, BLOCK_N)
    if addend is not None:
        total += tl.load(addend + token * HIDDEN + column, mask=column < HIDDEN)
    tl.store(out + token.to(tl.int64) * out_stride + column, total, mask=column < HIDDEN)
