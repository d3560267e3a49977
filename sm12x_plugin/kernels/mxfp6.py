"""MX-FP6 weights, sixteen in three words, which are widened to e4m3 and multiplied as MXFP8.

For the plain MMA, they go straight to bfloat16.
"""

import triton
import triton.language as tl

from sm12x_plugin.kernels import mx_bf16
from sm12x_plugin.kernels.loads import Operand, bytes_of


@triton.constexpr_function
def _mantissa_bits(format: str) -> int:
    return 3 if "e2m3" in format else 2


@triton.constexpr_function
def widened_too_small_by(format: str) -> float:
    """Return the factor that widened values lack, as e4m3's bias is 7. It holds for subnormals."""
    return 2.0 ** (7 - (1 if "e2m3" in format else 3))


@triton.jit
def _widen(bits: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Widen the four codes in a word's low 24 bits to its four bytes."""
    halves = (bits & 0x00000FFF) | ((bits << 4) & 0x0FFF0000)
    codes = (halves & 0x003F003F) | ((halves << 2) & 0x3F003F00)
    return ((codes & 0x1F1F1F1F) << 3 - _mantissa_bits(FORMAT)) | ((codes << 2) & 0x80808080)


@triton.jit
def load_words(
    w: Operand, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tuple:
    """Load the three words of each run of 16 columns."""
    run = (k // 16 + tl.zeros(w.rows.shape, tl.int32))[:, None] + tl.arange(0, BLOCK_K // 16)
    mask = w.live[:, None]
    if not EVEN_K:
        mask &= run < K // 16
    words = w.rows.to(tl.pointer_type(tl.uint32))[:, None] + (3 * run + w.skip // 4)
    first = tl.load(words, mask=mask, other=0)
    second = tl.load(words + 1, mask=mask, other=0)
    third = tl.load(words + 2, mask=mask, other=0)
    return first, second, third


@triton.jit
def widen(words: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    """Widen FP6 to [N, K] e4m3."""
    first, second, third = words
    even = tl.join(first, (second >> 16) | (third << 16))
    odd = tl.join((first >> 24) | (second << 8), third >> 8)
    fours = tl.reshape(tl.join(even, odd), (first.shape[0], 4 * first.shape[1]))
    return bytes_of(_widen(fours, FORMAT)).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low & 0x0000FFFF) | (high & 0xFFFF0000)


@triton.jit
def _tiny_pair(halves: tl.tensor, BIT: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Return the code at that bit of each half, as the bits of a bfloat16 that is too small."""
    PLACE: tl.constexpr = 7 - _mantissa_bits(FORMAT)
    moved = halves << PLACE - BIT if PLACE >= BIT else halves >> BIT - PLACE
    return (moved & (0x001F001F << PLACE)) | ((halves << 10 - BIT) & 0x80008000)


@triton.jit
def accumulate_in_bf16(
    acc: tl.tensor, a: tl.tensor, weights: tl.tuple, FORMAT: tl.constexpr
) -> tl.tensor:
    """Add one step's products in bfloat16. A pair is columns i and i + 8, 48 bits apart."""
    first, second, third = weights[0]
    ROWS: tl.constexpr = first.shape[0]
    RUNS: tl.constexpr = first.shape[1]
    # The bytes of columns 0 and 1 beside those of 4 and 5; and of 2 and 3 beside 6 and 7.
    early = tl.join(_halves(first, second), _halves((first >> 24) | (second << 8), third << 8))
    late = tl.join(
        _halves(first >> 8, (second >> 8) & 0xFF0000 | third << 24), _halves(second, third)
    )
    even = tl.join(_tiny_pair(early, 0, FORMAT), _tiny_pair(late, 4, FORMAT))
    odd = tl.join(_tiny_pair(early, 6, FORMAT), _tiny_pair(late, 10, FORMAT))
    w = tl.reshape(mx_bf16.halves_of(tl.join(even, odd)), (ROWS, 16 * RUNS))
    TOO_SMALL_BY: tl.constexpr = 2.0**120 * widened_too_small_by(FORMAT)
    w = mx_bf16.times(w, tl.full((), TOO_SMALL_BY, tl.float32).to(tl.bfloat16))
    w = tl.reshape(mx_bf16.scaled(w, weights[1]), (ROWS, RUNS, 8, 2))
    a = tl.permute(tl.reshape(a, (a.shape[0], RUNS, 2, 8)), (0, 1, 3, 2))
    return mx_bf16.dot_by_thread(acc, a, w, NARROWEST_LOAD=16)
