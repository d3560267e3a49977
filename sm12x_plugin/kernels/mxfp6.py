"""MX-FP6 weights, sixteen in three words, which are widened to e4m3 and multiplied as MXFP8."""

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import Operand, bytes_of


@triton.constexpr_function
def _mantissa_bits(format: str) -> int:
    return 3 if "e2m3" in format else 2


@triton.constexpr_function
def widened_too_small_by(format: str) -> float:
    """From the exponent's bias, which is 7 in e4m3. It holds for subnormals too."""
    return 2.0 ** (7 - (1 if "e2m3" in format else 3))


@triton.jit
def _widen(bits: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The four codes in a word's low 24 bits, as its bytes."""
    halves = (bits & 0x00000FFF) | ((bits << 4) & 0x0FFF0000)
    codes = (halves & 0x003F003F) | ((halves << 2) & 0x3F003F00)
    return ((codes & 0x1F1F1F1F) << 3 - _mantissa_bits(FORMAT)) | ((codes << 2) & 0x80808080)


@triton.jit
def load_widened(
    w: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """[N, BLOCK_K] e4m3."""
    run = (k // 16 + tl.zeros(w.rows.shape, tl.int32))[:, None] + tl.arange(0, BLOCK_K // 16)
    mask = w.live[:, None]
    if not EVEN_K:
        mask &= run < K // 16
    words = w.rows.to(tl.pointer_type(tl.uint32))[:, None] + (3 * run + w.skip // 4)
    first = tl.load(words, mask=mask, other=0)
    second = tl.load(words + 1, mask=mask, other=0)
    third = tl.load(words + 2, mask=mask, other=0)
    even = tl.join(first, (second >> 16) | (third << 16))
    odd = tl.join((first >> 24) | (second << 8), third >> 8)
    fours = tl.reshape(tl.join(even, odd), (w.rows.shape[0], BLOCK_K // 4))
    return bytes_of(_widen(fours, FORMAT)).to(tl.float8e4nv, bitcast=True)
