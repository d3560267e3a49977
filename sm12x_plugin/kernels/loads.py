"""Load tiles of operands and their scales. Rows that are not live are not read."""

import triton
import triton.language as tl

from sm12x_plugin.kernels.mxfp4 import widen


@triton.jit
def as_float(scale: tl.tensor) -> tl.tensor:
    """A float32 or UE8M0 scale."""
    if scale.dtype == tl.uint8:
        # The byte is a float32 exponent, but 0 means the subnormal 2 ** -127, and 255 not
        # infinity but NaN, which is infinity times zero.
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        scale = tl.fma(scale, 0.0, scale)
    return scale


@triton.jit
def load_scale(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return as_float(tl.load(pointers, mask=mask, other=0))


@triton.jit
def load_run(
    rows: tl.tensor,
    mask: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    COLUMNS_EACH: tl.constexpr,
    stride: tl.tensor = 1,
    skip: tl.tensor = 0,
) -> tl.tensor:
    """The elements that cover BLOCK_K columns of each row, from column k on, moved by `skip`."""
    first = (k // COLUMNS_EACH + tl.zeros(rows.shape, tl.int32))[:, None]
    index = first + tl.arange(0, BLOCK_K // COLUMNS_EACH)[None, :]
    if not EVEN_K:
        mask &= index < K // COLUMNS_EACH
    return tl.load(rows[:, None] + (index * stride + skip), mask=mask, other=0.0)


@triton.jit
def load_tile(
    rows: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    skip: tl.tensor = 0,
) -> tl.tensor:
    """BLOCK_K e4m3 values of each row, from column k on. Rows of bytes hold MXFP4."""
    if rows.dtype.element_ty == tl.uint8:
        words = rows.to(tl.pointer_type(tl.uint32))
        return widen(load_run(words, live[:, None], k, K, BLOCK_K, EVEN_K, 8, skip=skip // 4))
    else:
        return load_run(rows, live[:, None], k, K, BLOCK_K, EVEN_K, 1, skip=skip)
