"""Load tiles of operands and their scales. Rows that are not live are not read."""

from typing import NamedTuple

import triton
import triton.language as tl


class Operand(NamedTuple):
    """Rows of K values, each with one scale for every GROUP columns, or one if GROUP is None."""

    rows: tl.tensor
    # The other rows are not read.
    live: tl.tensor
    # Each row's first. If GROUP is None, the caller may keep the activations' to apply itself.
    scales: tl.tensor
    scale_stride: tl.tensor = 1
    # Where all even weight rows share their scales and so do the odd, this and `scales` are two
    # scalar pointers instead.
    odd_scales: tl.tensor = None
    # With LANES > 1, a row sums only every LANES-th run of BLOCK_K columns, starting at this one.
    lane: tl.tensor = 0
    # Bytes to add to every row of weights. A flattened loop then carries one number from step to
    # step. A pointer for each row costs registers, and on Triton 3.6 the pipelining of the loads.
    skip: tl.tensor = 0
    # NVFP4 activations' second scale, one for each row.
    global_scales: tl.tensor = None


@triton.jit
def as_float(scale: tl.tensor) -> tl.tensor:
    """Return a float32 or UE8M0 scale as float32."""
    if scale.dtype == tl.uint8:
        # The byte is a float32 exponent, but 0 means the subnormal 2 ** -127, and 255 not
        # infinity but NaN, which is infinity times zero.
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        scale = tl.fma(scale, 0.0, scale)
    return scale


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """View [N, K] words as [N, 4 K] bytes. That only renames them, so Triton moves nothing."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], words.shape[1] * 4))


@triton.jit
def scale_bytes(scales: tl.tensor) -> tl.tensor:
    """Return one scale for each group, where they were loaded four to a word."""
    if scales.dtype != tl.uint8:
        shifted = scales[:, :, None] >> (8 * tl.arange(0, 4))[None, None, :]
        scales = tl.reshape(shifted.to(tl.uint8), (scales.shape[0], 4 * scales.shape[1]))
    return scales


@triton.jit
def load_scale(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return as_float(tl.load(pointers, mask=mask, other=0))


@triton.jit
def rows_of(values: tl.tensor, row: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Return pointers to rows of dense activations. Those in bytes are FP4."""
    WIDTH: tl.constexpr = K // 2 if values.dtype.element_ty == tl.uint8 else K
    return values + row * WIDTH


@triton.jit
def scales_of(scales: tl.tensor, row: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Return pointers to each row's first scale. Bytes are read as words if they fill them."""
    GROUPS: tl.constexpr = 1 if GROUP is None else (K + GROUP - 1) // GROUP
    if scales.dtype.element_ty == tl.uint8 and GROUPS % 4 == 0:
        return scales.to(tl.pointer_type(tl.int32)) + row * (GROUPS // 4)
    else:
        return scales + row * GROUPS


@triton.jit
def scale_offset(
    row: tl.tensor, stride: tl.tensor, SCALE_ROWS: tl.constexpr, SWIZZLED: tl.constexpr
) -> tl.tensor:
    """Return the offset of a weight row's first scale. See also `dtypes.from_swizzled`."""
    if SWIZZLED:
        return row // 128 * stride + row % 32 * 4 + row // 32 % 4
    else:
        return row // SCALE_ROWS * stride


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
    """Load the elements that cover BLOCK_K columns of each row from column k, moved by `skip`."""
    first = (k // COLUMNS_EACH + tl.zeros(rows.shape, tl.int32))[:, None]
    index = first + tl.arange(0, BLOCK_K // COLUMNS_EACH)[None, :]
    if not EVEN_K:
        mask &= index < (K + COLUMNS_EACH - 1) // COLUMNS_EACH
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
    """Load BLOCK_K values of each row, from column k on."""
    return load_run(rows, live[:, None], k, K, BLOCK_K, EVEN_K, 1, skip=skip)


@triton.jit
def load_group_scales(
    operand: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """Load a scale byte for each group, four to a word if possible: Triton pipelines no less."""
    rows, live = operand.scales, operand.live[:, None]
    EACH: tl.constexpr = 4 * GROUP if rows.dtype.element_ty == tl.int32 else GROUP
    scales = load_run(rows, live, k, K, BLOCK_K, EVEN_K, EACH, operand.scale_stride)
    if scales.dtype == tl.float32:  # A power of two, whose exponent is the byte.
        scales = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    return scales


@triton.jit
def load_scale_bytes(
    w: Operand,
    k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """Load scales by the byte, even from words: each of an MMA's four threads needs only one."""
    if w.scales.dtype.element_ty != tl.int32:
        return load_group_scales(w, k, K, GROUP, BLOCK_K, EVEN_K)
    else:
        group = tl.arange(0, BLOCK_K // GROUP)[None, :]
        word = (k // (4 * GROUP) + tl.zeros(w.rows.shape, tl.int32))[:, None] + group // 4
        mask = w.live[:, None]
        if not EVEN_K:
            mask &= word * (4 * GROUP) < K
        words = w.scales[:, None] + word * w.scale_stride
        pointers = words.to(tl.pointer_type(tl.uint8)) + group % 4
        return tl.load(tl.multiple_of(pointers, (1, 4)), mask=mask, other=0)


@triton.jit
def load_block_scale(
    scales: tl.tensor, stride: tl.tensor, group: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Load a block's scale. Words hold the UE8M0 scales of four groups each."""
    if scales.dtype.element_ty == tl.int32:
        word = tl.load(scales + group // 4 * stride, mask=mask, other=0)
        return as_float((word >> group % 4 * 8).to(tl.uint8))
    else:
        return load_scale(scales + group * stride, mask)


@triton.jit
def load_weight_scales(w: Operand, group: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if w.odd_scales is None:
        return load_block_scale(w.scales, w.scale_stride, group, w.live & inside)
    else:
        even = load_block_scale(w.scales, w.scale_stride, group, inside)
        odd = load_block_scale(w.odd_scales, w.scale_stride, group, inside)
        return tl.where(tl.arange(0, w.live.shape[0]) % 2 == 0, even, odd)
