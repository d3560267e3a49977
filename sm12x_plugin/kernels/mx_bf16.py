"""MX operands as bfloat16, for a card that has no block-scaled MMA.

An e4m3 or e2m1 value times a power of two is exact in bfloat16, down to 2 ** -133. So the scales go
into the operands, and one plain MMA sums over the groups. The weights are its left operand, which
it reads from registers.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads
from triton.language.target_info import current_target

from sm12x_plugin.kernels import mxfp8
from sm12x_plugin.kernels.loads import (
    Operand,
    as_float,
    bytes_of,
    load_group_scales,
    load_scale_bytes,
    load_tile,
)
from sm12x_plugin.runtime.device import interpreting

PAIRS_TOO_SMALL_BY = tl.constexpr(2.0**126)
_INTERPRETING = tl.constexpr(interpreting())


@triton.jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply bfloat16 in pairs. Triton goes one at a time, and ptxas then has to pair them."""
    if _INTERPRETING:
        return a * b
    else:
        PAIRED: tl.constexpr = (
            "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
        )
        return tl.inline_asm_elementwise(PAIRED, "=r,r,r", [a, b], tl.bfloat16, True, pack=2)


@triton.jit
def scaled(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    if scales.dtype != tl.uint8:
        scales = bytes_of(scales)
    by_group = tl.reshape(values, (scales.shape[0], scales.shape[1], mxfp8.GROUP))
    factors = as_float(scales)[:, :, None]
    if values.dtype == tl.bfloat16:
        product = times(by_group, factors.to(tl.bfloat16))
    else:  # The conversion from e4m3 is slow but by way of float32.
        product = (by_group.to(tl.float32) * factors).to(tl.bfloat16)
    return tl.reshape(product, values.shape)


@triton.constexpr_function
def pairs_in_a_run(narrowest_load: int) -> int:
    """Return how many pairs Triton gives a thread side by side. Other counts change threads."""
    return (
        1
        if not triton.knobs.runtime.interpret and current_target().arch == 90
        else 32 // narrowest_load
    )


@triton.jit
def in_fp4_order(tile: tl.tensor) -> tl.tensor:
    """Reorder each 32 columns as `widen_fp4` does: a word's nibbles then stay in one thread."""
    ROWS: tl.constexpr = tile.shape[0]
    RUN: tl.constexpr = pairs_in_a_run(16)
    by_word_half_run = tl.reshape(tile, (ROWS, tile.shape[1] // 32, 4, 2, 4 // RUN, RUN))
    return tl.reshape(tl.permute(by_word_half_run, (0, 1, 4, 2, 5, 3)), tile.shape)


@triton.jit
def _byte_pairs(signs: tl.tensor, sizes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Widen both nibbles of a byte in each half. `signs` has it at bit 8, and `sizes` at bit 2."""
    if _INTERPRETING:
        merged = (signs & 0xFC00FC00) | (sizes & 0x03FF03FF)
    else:  # LLVM would make two instructions of that.
        SELECT: tl.constexpr = "lop3.b32 $0, $1, $2, 0xFC00FC00, 0xE4;"
        merged = tl.inline_asm_elementwise(SELECT, "=r,r,r", [signs, sizes], tl.uint32, True, 1)
    return (merged << 4) & 0x81C081C0, merged & 0x81C081C0


@triton.jit
def tiny_pairs(words: tl.tensor) -> tl.tensor:
    """Widen words with two more axes, over a word's nibbles i and i + 4 for each i.

    Each half of a result has the bits of a bfloat16 that is too small by PAIRS_TOO_SMALL_BY.
    """
    first, second = _byte_pairs(words << 8, words << 2)
    third, fourth = _byte_pairs(words, words >> 6)
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def halves_of(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def widen_fp4(words: tl.tensor) -> tl.tensor:
    """Widen FP4 from [N, K / 8] uint32 to [N, K] bfloat16."""
    ROWS: tl.constexpr = words.shape[0]
    RUN: tl.constexpr = pairs_in_a_run(16)
    pairs = tl.reshape(tiny_pairs(words), (ROWS, words.shape[1] // 4, 4, 4 // RUN, RUN))
    values = tl.reshape(halves_of(tl.permute(pairs, (0, 1, 3, 2, 4))), (ROWS, words.shape[1] * 8))
    return times(values, tl.full((), PAIRS_TOO_SMALL_BY, tl.float32).to(tl.bfloat16))


@triton.jit
def load_activations(
    a: Operand, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """Load activations in bfloat16. Our quantization has widened them, and a caller's has not."""
    values = load_tile(a.rows, a.live, k, K, BLOCK_K, EVEN_K)
    if values.dtype != tl.bfloat16:
        values = scaled(values, load_group_scales(a, k, K, mxfp8.GROUP, BLOCK_K, EVEN_K))
    return values


@triton.jit
def accumulate(acc: tl.tensor, a: tl.tensor, weights: tl.tuple) -> tl.tensor:
    return tl.dot(scaled(weights[0], weights[1]).to(a.dtype), tl.trans(a), acc)


@triton.jit
def _by_thread(pairs: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = pairs.shape[0]
    EACH: tl.constexpr = pairs.shape[2]
    runs = tl.reshape(pairs, (ROWS, pairs.shape[1] // 4, 4, EACH // RUN, 2 * RUN))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), (ROWS, pairs.shape[1] * 2 * EACH))


@triton.jit
def dot_by_thread(
    acc: tl.tensor, a: tl.tensor, w: tl.tensor, NARROWEST_LOAD: tl.constexpr
) -> tl.tensor:
    """Multiply two [rows, groups of columns, pairs, 2]. Each group stays in one thread."""
    RUN: tl.constexpr = pairs_in_a_run(NARROWEST_LOAD)
    return tl.dot(_by_thread(w, RUN).to(a.dtype), tl.trans(_by_thread(a, RUN)), acc)


@triton.jit
def as_fp4_pairs(a: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Order activations as `tiny_pairs` orders weights: a pair is columns i and i + 4 of eight."""
    ROWS: tl.constexpr = a.shape[0]
    pairs = tl.permute(tl.reshape(a, (ROWS, a.shape[1] // 8, 2, 4)), (0, 1, 3, 2))
    return tl.reshape(pairs, (ROWS, a.shape[1] // GROUP, GROUP // 2, 2))


@triton.jit
def load_scales(
    w: Operand, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """Load scales by the byte if each thread gets four. Triton pipelines fewer only as words."""
    THREADS: tl.constexpr = 128 if _INTERPRETING else num_threads()
    if w.rows.shape[0] * (BLOCK_K // mxfp8.GROUP) >= 4 * THREADS:
        return load_scale_bytes(w, k, K, mxfp8.GROUP, BLOCK_K, EVEN_K)
    else:
        return load_group_scales(w, k, K, mxfp8.GROUP, BLOCK_K, EVEN_K)


@triton.jit
def accumulate_unrounded(acc: tl.tensor, a: tl.tensor, weights: tl.tuple) -> tl.tensor:
    """Add the product of MXFP4 weights with activations that stay in their own 16-bit type."""
    words, scales = weights
    # A thread that holds a whole group widens one scale for it. Scales in words do not allow that.
    EACH: tl.constexpr = 32 if scales.dtype == tl.uint8 else 16
    w = tl.reshape(halves_of(tiny_pairs(words)), (words.shape[0], words.shape[1] * 8))
    w = scaled(times(w, tl.full((), PAIRS_TOO_SMALL_BY, tl.float32).to(tl.bfloat16)), scales)
    w = tl.reshape(w, (w.shape[0], w.shape[1] // EACH, EACH // 2, 2))
    return dot_by_thread(acc, as_fp4_pairs(a, EACH), w, NARROWEST_LOAD=8 if EACH == 32 else 16)
