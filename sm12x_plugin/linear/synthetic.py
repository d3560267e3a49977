"""Made-up calls, for checks and benchmarks."""

import torch

from sm12x_plugin.common.exact import exact_activations, exact_weights, stored_like
from sm12x_plugin.common.launch import ceil_div
from sm12x_plugin.common.reference import to_fp8
from sm12x_plugin.common.scales import FP8
from sm12x_plugin.linear.call import Call, Shape


def outline(
    shape: Shape, dtype: torch.dtype = torch.bfloat16, scale_dtype: torch.dtype = torch.float32
) -> Call:
    """A call whose tensors have only shapes and dtypes. `dtype` is x's, and may be e4m3."""
    n, k, block, groups = shape
    blocks = ceil_div(n, block[0]), ceil_div(k, block[1])
    with torch.device("meta"):
        return Call(
            torch.empty(1, groups, k, dtype=dtype),
            torch.empty(groups, n, k, dtype=FP8),
            torch.empty(groups, *blocks, dtype=scale_dtype),
            block,
            torch.empty(1, groups, blocks[1]) if dtype == FP8 else None,
        )


def exact_call(pattern: Call, tokens: int, generator: torch.Generator) -> Call:
    """Like the pattern in all but its batch size and its values."""
    _, k, block, groups = pattern.shape

    def uniform(like: torch.Tensor | None, *size: int) -> torch.Tensor | None:
        values = torch.rand(size, generator=generator, device=generator.device) + 0.5
        return None if like is None else values.to(like.dtype)

    weight, weight_scale = exact_weights(pattern.weight, pattern.weight_scale, generator)
    x, x_scale = exact_activations(tokens * groups, k, generator).view(tokens, groups, k), None
    if pattern.x_scale is not None:
        x, x_scale = to_fp8(x, block[1])
        x_scale = stored_like(pattern.x_scale.new_empty(x_scale.shape), x_scale)
    return Call(
        x.to(pattern.x.dtype).contiguous(),
        weight,
        stored_like(pattern.weight_scale, weight_scale),
        block,
        x_scale,
        uniform(pattern.bias, groups, pattern.shape.n),
        uniform(pattern.row_scale, tokens, groups),
    )
