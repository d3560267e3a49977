"""Made-up values whose products sum exactly, in any order and on any tensor core."""

import math

import torch

from sm12x_plugin.common.launch import ceil_div
from sm12x_plugin.common.scales import FP8


def exact_weights(
    like: torch.Tensor, like_scale: torch.Tensor, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A stack of small integer matrices, in about the memory of one, and short float32 scales."""
    count, rows, columns = like.shape
    # The matrices are overlapping windows on one pool, aligned as the pattern's are.
    shift, row_stride = 16 + like.stride(0) % 16, like.stride(1)
    pool = _integers(-2, 2, (count * shift + rows * row_stride + columns,), generator)
    values = pool.to(FP8).as_strided(like.shape, (shift, row_stride, 1))
    # Large enough that gate and up reach the limits that models set.
    typical = 2.0 ** -round(math.log2(columns) / 2)
    return values, _integers(4, 10, like_scale.shape, generator).float() * (typical / 8)


def stored_like(like: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if like.dtype != torch.float32:
        scale = (scale.log2().round() + 127).to(torch.uint8).view(like.dtype)
    # Kernels are compiled for the strides too. A broadcast scale cannot be written to.
    strides = scale.stride() if 0 in like.stride() else like.stride()
    return scale.new_empty_strided(like.shape, strides).copy_(scale)


def exact_activations(tokens: int, hidden: int, generator: torch.Generator) -> torch.Tensor:
    """Integers up to 7, as 448 is 7 * 64, times powers of two that differ by token and group."""
    x = _integers(-7, 7, (tokens, hidden), generator)
    x[:, ::32] = 7
    by_group = _integers(-1, 0, (tokens, ceil_div(hidden, 128)), generator)
    exponent = _integers(-2, 0, (tokens, 1), generator) + by_group.repeat_interleave(128, 1)
    return x * 2.0 ** exponent[:, :hidden]


def _integers(
    low: int, high: int, size: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    return torch.randint(
        low, high + 1, size, generator=generator, device=generator.device, dtype=torch.float16
    )
