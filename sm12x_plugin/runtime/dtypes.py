"""How torch holds each format's elements and scales."""

import torch

from sm12x_plugin.core.formats import MXFP8_BLOCKS, Layout, WeightFormat

FP8 = torch.float8_e4m3fn
FP8_MAX, FP4_MAX = 448.0, 6.0
# A dynamic scale comes from at least this maximum, so that zeros are not divided by zero.
SMALLEST_AMAX = 1e-10

UE8M0_DTYPES = (torch.float8_e8m0fnu, torch.uint8)
SCALE_DTYPES: tuple[torch.dtype, ...] = (torch.float32, *UE8M0_DTYPES)
# DeepGEMM's: a word holds the 8-bit scales of four blocks along K, the first in its lowest byte.
PACKED_SCALES = torch.int32

# FlashInfer swizzles such words, in tiles of this many rows.
SWIZZLED_ROWS = 128

# By the names in a WeightFormat.
STORAGE = {"e4m3": FP8, "float32": torch.float32} | dict.fromkeys(
    ("e2m1", "e2m3", "e3m2", "ue8m0"), torch.uint8
)


def scale_dtypes(format: WeightFormat) -> tuple[torch.dtype, ...]:
    """Return the dtypes in which the kernels read a format's weight scales."""
    if format.scale == "e4m3":
        return (FP8,)
    return UE8M0_DTYPES if format.microscaled and format != MXFP8_BLOCKS else SCALE_DTYPES


def scale_values(scale: torch.Tensor, kind: str = "ue8m0") -> torch.Tensor:
    """Return scales as float32. `kind` says what a byte is: UE8M0's b is 2 ** (b - 127)."""
    if scale.dtype == PACKED_SCALES:
        scale = scale.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if scale.itemsize == 1:
        return scale.view(FP8 if kind == "e4m3" else torch.float8_e8m0fnu).float()
    return scale


def as_kernel_argument(scale: torch.Tensor) -> torch.Tensor:
    """View 8-bit scales as bytes, as Triton has no UE8M0 pointer type."""
    return scale.view(torch.uint8) if scale.itemsize == 1 else scale


def holds_words(tensor: torch.Tensor) -> bool:
    """Return whether a tensor of bytes can be read four at a time."""
    *outer, last = tensor.stride()
    counts = (*outer, tensor.shape[-1], tensor.storage_offset(), tensor.data_ptr())
    return tensor.itemsize == last == 1 and not any(count % 4 for count in counts)


def as_words(scale: torch.Tensor) -> torch.Tensor:
    """View microscales as words where they lie so, as Triton pipelines no narrower load."""
    scale = as_kernel_argument(scale)
    return scale.view(PACKED_SCALES) if holds_words(scale) else scale


def from_swizzled(scale: torch.Tensor, rows: int, *matrices: int) -> torch.Tensor:
    """View FlashInfer's scales as [*matrices, tiles, 4, 32, words].

    Row 128 a + 32 b + c is at [a, b, c]. Rows and words are both padded.
    """
    tiles = -(-rows // SWIZZLED_ROWS)
    words = scale.view(*matrices, -1).view(PACKED_SCALES)
    return words.view(*matrices, tiles, -1, 32, 4).transpose(-3, -1)


def unswizzled(scale: torch.Tensor, rows: int) -> torch.Tensor:
    """Copy `from_swizzled`'s view to [rows, words]."""
    return scale.flatten(-4, -2)[..., :rows, :]


def packed_block_scales(rows: int, columns: int, groups: int = 1) -> torch.Tensor:
    """Return scales without data for blocks of 128, as `view_scales` gives DeepGEMM's words."""
    words = torch.empty(groups, -(-columns // 512), rows, dtype=PACKED_SCALES, device="meta")
    return words.mT[:, ::128]


def view_scales(
    layout: Layout | None, format: WeightFormat, weight: torch.Tensor, scale: torch.Tensor
) -> torch.Tensor:
    """Return a view of an engine's weight scales, in the form that the kernels take."""
    if layout is Layout.SWIZZLED:
        return from_swizzled(scale, weight.shape[-2], *weight.shape[:-2])
    if layout is Layout.DEEP_GEMM and format.block and scale.dtype == PACKED_SCALES:
        rows = format.block[0]
        return scale[::rows] if scale.dim() == 2 else scale[:, ::rows]
    return scale
