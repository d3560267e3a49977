"""One step of the K loop in each format. FORMAT is a `WeightFormat.kernel`."""

import triton
import triton.language as tl

from sm12x_plugin.kernels import fp8_block, fp8_row, mx_bf16, mxfp4, mxfp6, mxfp8, nvfp4
from sm12x_plugin.kernels.loads import (
    Operand,
    load_block_scale,
    load_group_scales,
    load_scale_bytes,
    load_tile,
    load_weight_scales,
)


@triton.constexpr_function
def has(format: str, part: str) -> bool:
    return part in format


@triton.constexpr_function
def too_small_by(format: str) -> float:
    """Return the factor that a sum lacks, as the weights were widened by moving their bits."""
    if format.startswith("mxfp6") and "bf16" not in format:
        return mxfp6.widened_too_small_by(format)
    by_format = {"mxfp4": mxfp4.WIDENED_TOO_SMALL_BY, "nvfp4_bf16": nvfp4.WIDENED_TOO_SMALL_BY}
    return by_format[format].value if format in by_format else 1.0


@triton.jit
def load_activations(
    a: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SCALED_MMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load one step's values, and their scales if those change along K."""
    k = k + a.lane * BLOCK_K
    if FORMAT == "fp8_row" or FORMAT == "nvfp4_bf16" or has(FORMAT, "a16"):
        return load_tile(a.rows, a.live, k, K, BLOCK_K, EVEN_K), 1.0
    elif FORMAT == "nvfp4":
        values = nvfp4.load_packed(a, k, K, BLOCK_K, EVEN_K)
        return values, load_group_scales(a, k, K, GROUP, BLOCK_K, EVEN_K)
    elif FORMAT == "fp8_block":
        values = load_tile(a.rows, a.live, k, K, BLOCK_K, EVEN_K)
        inside = a.live & ((k < K) | EVEN_K)
        return values, load_block_scale(a.scales, a.scale_stride, k // GROUP, inside)
    elif has(FORMAT, "bf16"):
        return mx_bf16.load_activations(a, k, K, BLOCK_K, EVEN_K), 1.0
    else:
        tl.static_assert(has(FORMAT, "mxfp"))
        return mxfp8.load_activations(a, k, K, BLOCK_K, EVEN_K, SCALED_MMA)


@triton.jit
def load_weights(
    w: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k = k + w.lane * BLOCK_K
    if FORMAT == "mxfp4":
        values = mxfp4.widen(mxfp4.load_words(w, k, K, BLOCK_K, EVEN_K))
    elif FORMAT == "mxfp4_bf16":
        values = mx_bf16.widen_fp4(mxfp4.load_words(w, k, K, BLOCK_K, EVEN_K))
    elif has(FORMAT, "mxfp6"):
        values = mxfp6.load_words(w, k, K, BLOCK_K, EVEN_K)
        if not has(FORMAT, "bf16"):
            values = mxfp6.widen(values, FORMAT)
    elif FORMAT == "nvfp4_bf16" or FORMAT == "mxfp4_a16_bf16":
        values = mxfp4.load_words(w, k, K, BLOCK_K, EVEN_K)
    elif FORMAT == "nvfp4":
        values = nvfp4.load_packed(w, k, K, BLOCK_K, EVEN_K)
    else:
        values = load_tile(w.rows, w.live, k, K, BLOCK_K, EVEN_K, w.skip)
    if FORMAT == "fp8_row" or FORMAT == "unquantized_a16":
        return values, 1.0
    elif has(FORMAT, "fp8_block"):
        return values, load_weight_scales(w, k // GROUP, (k < K) | EVEN_K)
    elif FORMAT == "nvfp4_bf16":
        return values, load_scale_bytes(w, k, K, GROUP, BLOCK_K, EVEN_K)
    elif FORMAT == "mxfp4_a16_bf16":
        return values, mx_bf16.load_scales(w, k, K, BLOCK_K, EVEN_K)
    else:
        return values, load_group_scales(w, k, K, GROUP, BLOCK_K, EVEN_K)


@triton.jit
def accumulate(
    acc: tl.tensor,
    a: tl.tuple,
    w: tl.tuple,
    FORMAT: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    if FORMAT == "fp8_row":
        if WEIGHTS_FIRST:
            a, w = w, a
        return fp8_row.dot(a[0], w[0], acc, SCALED_MMA)
    elif FORMAT == "fp8_block":
        return fp8_block.accumulate(acc, a, w, SCALED_MMA, WEIGHTS_FIRST)
    elif FORMAT == "unquantized_a16":
        tl.static_assert(WEIGHTS_FIRST)
        return tl.dot(w[0], tl.trans(a[0]), acc)
    elif FORMAT == "fp8_block_a16_bf16":
        tl.static_assert(WEIGHTS_FIRST)
        return fp8_block.accumulate_unrounded(acc, a[0], w)
    elif FORMAT == "nvfp4":
        if WEIGHTS_FIRST:
            a, w = w, a
        return nvfp4.accumulate_packed(acc, a, w)
    elif FORMAT == "nvfp4_bf16":
        tl.static_assert(WEIGHTS_FIRST)
        return nvfp4.accumulate_widened(acc, a[0], w)
    elif FORMAT == "mxfp4_a16_bf16":
        tl.static_assert(WEIGHTS_FIRST)
        return mx_bf16.accumulate_unrounded(acc, a[0], w)
    elif has(FORMAT, "mxfp6") and has(FORMAT, "bf16"):
        tl.static_assert(WEIGHTS_FIRST)
        return mxfp6.accumulate_in_bf16(acc, a[0], w, FORMAT)
    elif has(FORMAT, "bf16"):
        tl.static_assert(WEIGHTS_FIRST)
        return mx_bf16.accumulate(acc, a[0], w)
    else:
        return mxfp8.accumulate(acc, a, w, SCALED_MMA, WEIGHTS_FIRST)
