"""The K loop that every GEMM kernel is built on. It schedules; `formats` loads and multiplies."""

import triton
import triton.language as tl

from sm12x_plugin.kernels.formats import (
    accumulate,
    has,
    load_activations,
    load_weights,
    too_small_by,
)
from sm12x_plugin.kernels.fp8_block import load_step_scales
from sm12x_plugin.kernels.loads import Operand, load_scale, load_weight_scales
from sm12x_plugin.kernels.pdl import await_previous


@triton.jit
def tile_product(
    a: Operand,
    w: Operand,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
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
    """Return the [M, N] float32 products of M activation rows with N weight rows, with scales.

    WEIGHTS_FIRST makes the weights the MMA's left operand, whose right one may be 8 wide.
    SPAN, a whole number of loop steps, limits the sum to that many columns from `start`.
    PDL_WAIT waits for the previous launch, once the weights of EARLY loop steps are on their way.
    FLATTENED says that the caller flattens the loop into one of its own.
    PREFETCH_SCALES keeps block scales a step ahead in registers. Where an SM runs many short
    programs, that takes less time than the pipeline's way through shared memory.
    """
    M: tl.constexpr = a.rows.shape[0]
    N: tl.constexpr = w.rows.shape[0]
    STEP: tl.constexpr = BLOCK_K * LANES
    LENGTH: tl.constexpr = K if SPAN is None else SPAN
    EVEN_K: tl.constexpr = K % LENGTH == 0 and LENGTH % (STEP * UNROLL) == 0
    HEAD: tl.constexpr = min(EARLY * UNROLL, (LENGTH + STEP - 1) // STEP)
    # In a wide tile, channel scales would hold a quarter of the loop's registers.
    SCALES_FIRST: tl.constexpr = WEIGHTS_FIRST and not FLATTENED
    BY_ROW: tl.constexpr = FORMAT == "fp8_row"
    BY_GROUP: tl.constexpr = has(FORMAT, "mxfp") and not has(FORMAT, "bf16") and not SCALED_MMA
    if BY_GROUP:
        acc = tl.zeros((N, M, BLOCK_K // GROUP), tl.float32)
    else:
        acc = tl.zeros((N, M) if WEIGHTS_FIRST else (M, N), tl.float32)

    a_head: tl.tuple = ()
    w_head: tl.tuple = ()
    for part in tl.static_range(HEAD):
        w_head += (load_weights(w, start + part * STEP, K, FORMAT, GROUP, BLOCK_K, EVEN_K),)
    if BY_ROW and SCALES_FIRST:
        w_scale = load_weight_scales(w, 0, True)
    elif BY_ROW and FLATTENED:
        w_scale = tl.zeros((N,), tl.float32)
    await_previous(PDL_WAIT)
    a_scale = load_scale(a.scales, a.live)[:, None] if BY_ROW and a.scales is not None else 1.0
    for part in tl.static_range(HEAD):
        k = start + part * STEP
        a_head += (load_activations(a, k, K, FORMAT, GROUP, BLOCK_K, EVEN_K, SCALED_MMA),)

    AHEAD: tl.constexpr = PREFETCH_SCALES and FORMAT == "fp8_block"
    LOADED: tl.constexpr = "fp8_row" if AHEAD else FORMAT
    if AHEAD:
        ahead = load_step_scales(a, w, start + HEAD * STEP, K, GROUP, BLOCK_K, LANES, UNROLL)
    # Naming the stages here has Triton pipeline the scale loads too, not only the operands.
    for base in tl.range(HEAD * STEP, LENGTH, STEP * UNROLL, num_stages=None if AHEAD else STAGES):
        if AHEAD:
            scales, following = ahead, start + base + STEP * UNROLL
            ahead = load_step_scales(a, w, following, K, GROUP, BLOCK_K, LANES, UNROLL)
        for part in tl.static_range(UNROLL):
            column = start + base + part * STEP
            a_tile = load_activations(a, column, K, LOADED, GROUP, BLOCK_K, EVEN_K, SCALED_MMA)
            w_tile = load_weights(w, column, K, LOADED, GROUP, BLOCK_K, EVEN_K)
            if AHEAD:
                a_tile, w_tile = (a_tile[0], scales[part][0]), (w_tile[0], scales[part][1])
            acc = accumulate(acc, a_tile, w_tile, FORMAT, SCALED_MMA, WEIGHTS_FIRST)
        if BY_ROW and FLATTENED:
            # Only here is it pipelined; after the loop, each block of a sweep would wait for it.
            w_scale = load_weight_scales(w, 0, True)
    for part in tl.static_range(HEAD):
        acc = accumulate(acc, a_head[part], w_head[part], FORMAT, SCALED_MMA, WEIGHTS_FIRST)

    if BY_GROUP:
        acc = tl.sum(acc, axis=2)
    if WEIGHTS_FIRST:
        acc = tl.trans(acc)
    if too_small_by(FORMAT) != 1:
        acc *= too_small_by(FORMAT)
    if a.global_scales is not None:
        acc *= load_scale(a.global_scales, a.live)[:, None]
    if BY_ROW:
        if not SCALES_FIRST and not FLATTENED:
            w_scale = load_weight_scales(w, 0, True)
        acc *= a_scale * w_scale[None, :]
    return acc
