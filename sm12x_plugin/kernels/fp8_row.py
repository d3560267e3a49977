"""FP8 operands with one scale for a whole row, which the K loop applies at its end."""

import triton
import triton.language as tl


@triton.jit
def dot(lhs: tl.tensor, rhs: tl.tensor, acc: tl.tensor, SCALED_MMA: tl.constexpr) -> tl.tensor:
    """Return acc + lhs @ rhs.T."""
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
