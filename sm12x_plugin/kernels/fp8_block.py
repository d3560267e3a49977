"""FP8 operands with a scale for every GROUP columns, applied to each step's sum."""

import triton
import triton.language as tl

from sm12x_plugin.kernels.fp8_row import dot
from sm12x_plugin.kernels.loads import Operand, load_scale, load_tile, load_weight_scales


@triton.jit
def accumulate(
    acc: tl.tensor,
    activations: tl.tuple,
    weights: tl.tuple,
    SCALED_MMA: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    a, a_scale = activations
    w, w_scale = weights
    if WEIGHTS_FIRST:
        return acc + dot(w, a, None, SCALED_MMA) * (w_scale[:, None] * a_scale[None, :])
    else:
        return acc + dot(a, w, None, SCALED_MMA) * (a_scale[:, None] * w_scale[None, :])


@triton.jit
def accumulate_unrounded(acc: tl.tensor, a: tl.tensor, weights: tl.tuple) -> tl.tensor:
    """Add the product with activations that stay in their own 16-bit type."""
    w, w_scale = weights
    # The conversion to bfloat16 is slow but by way of float32.
    w = w.to(tl.float32).to(a.dtype) if a.dtype == tl.bfloat16 else w.to(a.dtype)
    return acc + tl.dot(w, tl.trans(a)) * w_scale[:, None]


@triton.jit
def load_step_scales(
    a: Operand,
    w: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Load both operands' block scales, for each part of a loop step that may lie past K."""
    scales: tl.tuple = ()
    for part in tl.static_range(UNROLL):
        a_k, w_k = k + (part * LANES + a.lane) * BLOCK_K, k + (part * LANES + w.lane) * BLOCK_K
        a_scale = load_scale(a.scales + a_k // GROUP * a.scale_stride, a.live & (a_k < K))
        scales += ((a_scale, load_weight_scales(w, w_k // GROUP, w_k < K)),)
    return scales


@triton.jit
def twin_products(
    a: Operand,
    w: Operand,
    twin: Operand,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SCALED_MMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Compute `tile_product` for two tiles of weights, each within one row of scale blocks.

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
        acc += dot(a_tile, w_tile, None, SCALED_MMA) * (a_scale * w_scale)[:, None]
        twin_acc += dot(a_tile, twin_tile, None, SCALED_MMA) * (a_scale * twin_scale)[:, None]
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
