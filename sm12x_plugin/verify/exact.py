"""Made-up values whose products sum exactly, in any order and on any tensor core."""

import math

import torch

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.runtime.dtypes import PACKED_UE8M0
from sm12x_plugin.runtime.launch import ceil_div


def exact_weights(
    format: WeightFormat, like: torch.Tensor, like_scale: torch.Tensor, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A stack of small integer matrices, in about the memory of one, and their short scales."""
    # Scales this large take gate and up to the limits that models set. A byte of e2m1 may be
    # anything: it is two values, each about twice as large as the FP8 ones here.
    low, high, spread = {"e4m3": (-2, 2, 1), "e2m1": (0, 255, 8)}[format.element]
    exponent = -round(math.log2(like.shape[2] * spread) / 2)
    if format.microscaled:  # They are so many that they too must share one matrix's memory.
        scale = _windows(like_scale, 125 + exponent, 128 + exponent, torch.uint8, generator)
        scale = scale.view(like_scale.dtype)
    else:
        *outer, last = like_scale.shape
        size = *outer, 4 * last if like_scale.dtype == PACKED_UE8M0 else last
        scale = _integers(4, 10, size, generator).float() * 2.0 ** (exponent - 3)
        scale = stored_like(like_scale, scale)
    return _windows(like, low, high, like.dtype, generator), scale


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


def scales_like(format: WeightFormat, like: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Rounded to values that the format's scales take, whatever type holds them."""
    return stored_like(like, scale.log2().round().exp2() if format.scale == "ue8m0" else scale)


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
