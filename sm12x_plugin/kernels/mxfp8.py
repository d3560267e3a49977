"""FP8 operands that both have a UE8M0 scale for every 32 columns.

The block-scaled MMA applies such scales itself. The plain one must keep each group's sum apart
until it is scaled, so every activation row becomes one row a group, zero outside that group.
That spends MMA columns, which a batch of few rows has to spare. More go by `mx_bf16`.
"""

import triton
import triton.language as tl

from sm12x_plugin.core.formats import MXFP8
from sm12x_plugin.kernels.loads import (
    Operand,
    as_float,
    load_group_scales,
    load_run,
    load_tile,
    scale_bytes,
)

GROUP = tl.constexpr(MXFP8.group)


@triton.jit
def _repeat(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = values.shape[0]
    return tl.reshape(tl.broadcast_to(values[:, None], (COUNT, TIMES)), (COUNT * TIMES,))


@triton.jit
def load_activations(
    a: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SCALED_MMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    if SCALED_MMA:
        values = load_tile(a.rows, a.live, k, K, BLOCK_K, EVEN_K)
    else:
        group = tl.arange(0, a.rows.shape[0] * GROUPS) % GROUPS
        inside = tl.arange(0, BLOCK_K)[None, :] // GROUP == group[:, None]
        mask = _repeat(a.live, GROUPS)[:, None] & inside
        first = _repeat(k, GROUPS) if len(k.shape) == 1 else k
        values = load_run(_repeat(a.rows, GROUPS), mask, first, K, BLOCK_K, EVEN_K, 1)
    return values, load_group_scales(a, k, K, GROUP, BLOCK_K, EVEN_K)


@triton.jit
def accumulate(
    acc: tl.tensor,
    activations: tl.tuple,
    weights: tl.tuple,
    SCALED_MMA: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    """Add one step's products. The plain MMA's `acc` is [weight rows, input rows, groups]."""
    a, a_scales = activations[0], scale_bytes(activations[1])
    w, w_scales = weights[0], scale_bytes(weights[1])
    if not SCALED_MMA:
        tl.static_assert(WEIGHTS_FIRST)
        sums = tl.reshape(tl.dot(w, tl.trans(a)), acc.shape)
        # One scale at a time, as their product could overflow beside a sum of zero.
        return acc + sums * as_float(a_scales)[None, :, :] * as_float(w_scales)[:, None, :]
    elif WEIGHTS_FIRST:
        return tl.dot_scaled(w, w_scales, "e4m3", tl.trans(a), a_scales, "e4m3", acc)
    else:
        return tl.dot_scaled(a, a_scales, "e4m3", tl.trans(w), w_scales, "e4m3", acc)
