"""How torch holds each format's elements and scales."""

import torch

from sm12x_plugin.core.formats import MXFP8_BLOCKS, WeightFormat

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# A dynamic scale comes from at least this maximum, so that zeros are not divided by zero.
SMALLEST_AMAX = 1e-10
# What each four bits of an MXFP4 weight stand for.
E2M1_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))

UE8M0_DTYPES = (torch.float8_e8m0fnu, torch.uint8)
SCALE_DTYPES: tuple[torch.dtype, ...] = (torch.float32, *UE8M0_DTYPES)
# DeepGEMM's: a word holds the UE8M0 scales of four blocks along K, the first in its lowest byte.
PACKED_UE8M0 = torch.int32

# FlashInfer swizzles such words, in tiles of this many rows.
SWIZZLED_ROWS = 128

# By the names in a WeightFormat.
STORAGE = {"e4m3": FP8, "e2m1": torch.uint8, "float32": torch.float32, "ue8m0": torch.uint8}


def scale_dtypes(format: WeightFormat) -> tuple[torch.dtype, ...]:
    """Those in which the kernels read a format's weight scales."""
    return UE8M0_DTYPES if format.microscaled and format != MXFP8_BLOCKS else SCALE_DTYPES


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """A scale tensor as float32. A UE8M0 byte b stands for 2 ** (b - 127)."""
    if scale.dtype == PACKED_UE8M0:
        scale = scale.flatten().contiguous().view(torch.uint8).view(*scale.shape[:-1], -1)
    if scale.dtype in UE8M0_DTYPES:
        return scale.view(torch.float8_e8m0fnu).float()
    return scale


def as_kernel_argument(scale: torch.Tensor) -> torch.Tensor:
    """Triton has no UE8M0 pointer type, so the kernels take those scales as bytes."""
    return scale.view(torch.uint8) if scale.dtype in UE8M0_DTYPES else scale


def holds_words(tensor: torch.Tensor) -> bool:
    """Whether a tensor of bytes can be read four at a time."""
    *outer, last = tensor.stride()
    counts = (*outer, tensor.shape[-1], tensor.storage_offset(), tensor.data_ptr())
    return tensor.itemsize == last == 1 and not any(count % 4 for count in counts)


def as_words(scale: torch.Tensor) -> torch.Tensor:
    """MX scales, packed where they lie so. Triton pipelines no narrower load."""
    scale = as_kernel_argument(scale)
    return scale.view(PACKED_UE8M0) if holds_words(scale) else scale


def from_swizzled(scale: torch.Tensor, rows: int) -> torch.Tensor:
    """A view of FlashInfer's scales for a matrix, as [tiles, 4, 32, words].

    Row 128 a + 32 b + c is at [a, b, c]. Rows and words are both padded.
    """
    tiles = -(-rows // SWIZZLED_ROWS)
    return scale.view(-1).view(PACKED_UE8M0).view(tiles, -1, 32, 4).permute(0, 3, 2, 1)
