"""Made-up values whose products sum exactly, in any order and on any tensor core."""

import math

import torch

from sm12x_plugin.runtime.dtypes import FP8, PACKED_UE8M0
from sm12x_plugin.runtime.launch import ceil_div


def exact_weights(
    like: torch.Tensor, like_scale: torch.Tensor, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A stack of small integer matrices, in about the memory of one, and short float32 scales."""
    size = like_scale.shape
    if like_scale.dtype == PACKED_UE8M0:
        size = torch.Size((*size[:-1], 4 * size[-1]))
    scale = _integers(4, 10, size, generator).float()
    return _values(like, generator), scale * (2.0 ** _typical_exponent(like) / 8)


def exact_mx_weights(
    like: torch.Tensor, like_scale: torch.Tensor, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """With UE8M0 scales, which are so many that they too must share one matrix's memory."""
    typical = 127 + _typical_exponent(like)
    scale = _windows(like_scale, typical - 2, typical + 1, torch.uint8, generator)
    return _values(like, generator), scale.view(like_scale.dtype)


def _values(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    low, high = (-2, 2) if like.dtype == FP8 else (0, 255)  # Any byte is two MXFP4 values.
    return _windows(like, low, high, like.dtype, generator)


def _typical_exponent(weights: torch.Tensor) -> int:
    """Of a scale large enough that gate and up reach the limits that models set."""
    # A byte of MXFP4 is two values, each about twice as large as the FP8 ones here.
    columns = weights.shape[2] * (1 if weights.dtype == FP8 else 8)
    return -round(math.log2(columns) / 2)


def _windows(
    like: torch.Tensor, low: int, high: int, dtype: torch.dtype, generator: torch.Generator
) -> torch.Tensor:
    """Matrices of integers that overlap in one pool, aligned as the pattern's are."""
    strides = (64 + like.stride(0) % 64, *like.stride()[1:])
    size = sum(count * stride for count, stride in zip(like.shape, strides, strict=True))
    return _integers(low, high, (size,), generator).to(dtype).as_strided(like.shape, strides)


def stored_like(like: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """For packed scales, `scale` has an entry for each byte."""
    if like.dtype != torch.float32:
        scale = (scale.log2().round() + 127).to(torch.uint8).view(like.dtype)
    # Kernels are compiled for the strides too. A broadcast scale cannot be written to.
    strides = scale.stride() if 0 in like.stride() else like.stride()
    return scale.new_empty_strided(like.shape, strides).copy_(scale)


def exact_activations(
    tokens: int, hidden: int, generator: torch.Generator, group: int = 128
) -> torch.Tensor:
    """Integers up to 7, as 448 is 7 * 64, times powers of two that differ by token and group."""
    x = _integers(-7, 7, (tokens, hidden), generator)
    x[:, ::32] = 7
    by_group = _integers(-1, 0, (tokens, ceil_div(hidden, group)), generator)
    exponent = _integers(-2, 0, (tokens, 1), generator) + by_group.repeat_interleave(group, 1)
    return x * 2.0 ** exponent[:, :hidden]


def _integers(
    low: int, high: int, size: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    return torch.randint(
        low, high + 1, size, generator=generator, device=generator.device, dtype=torch.float16
    )
