"""MXFP4 weights, which are widened to e4m3, eight at a time, and then multiplied as MXFP8.

Triton runs an FP8 x FP4 product in bfloat16 on sm_12x, and an FP8 x FP8 one on the tensor cores'
FP8 path. An e2m1 value's bits, moved to their places in an e4m3 byte, stand for a 64th of it,
the subnormal 0.5 included.

Each 32 columns come out even ones first. That is the order in which an MMA's threads hold a
word's low and high nibbles, so nothing moves between threads. `evens_first` puts the other
operand in the same order.
"""

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import Operand, bytes_of, load_run

WIDENED_TOO_SMALL_BY = tl.constexpr(64.0)


@triton.jit
def evens_first(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Reorder each RUN columns."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    pairs = tl.reshape(tile, (ROWS, COLUMNS // RUN, RUN // 2, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), (ROWS, COLUMNS))


@triton.jit
def widen(words: tl.tensor) -> tl.tensor:
    """Widen FP4 from [N, K / 8] uint32 to [N, K] e4m3."""
    SIGNS: tl.constexpr = 0x80808080
    MAGNITUDES: tl.constexpr = 0x1C1C1C1C
    low = ((words << 2) & MAGNITUDES) | ((words << 4) & SIGNS)
    high = ((words >> 2) & MAGNITUDES) | (words & SIGNS)
    return bytes_of(evens_first(tl.interleave(low, high), 8)).to(tl.float8e4nv, bitcast=True)


@triton.jit
def load_words(
    w: Operand, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    words = w.rows.to(tl.pointer_type(tl.uint32))
    return load_run(words, w.live[:, None], k, K, BLOCK_K, EVEN_K, 8, skip=w.skip // 4)
