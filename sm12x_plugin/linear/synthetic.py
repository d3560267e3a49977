"""Made-up calls, for checks and benchmarks."""

import torch

from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.runtime.dtypes import FP8, FP8_MAX
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.verify.exact import exact_activations, exact_weights, scales_like, stored_like
from sm12x_plugin.verify.reference import to_fp8


def meta_layer(
    spec: LinearSpec, dtype: torch.dtype = torch.bfloat16, scale_dtype: torch.dtype = torch.float32
) -> LinearArgs:
    """A call whose tensors have only shapes and dtypes. `dtype` is x's, and may be e4m3."""
    (n, k, format, groups), block = spec, spec.block
    blocks = ceil_div(n, block[0]), ceil_div(k, block[1])
    with torch.device("meta"):
        return LinearArgs(
            torch.empty(2, groups, k, dtype=dtype),
            torch.empty(groups, n, k, dtype=FP8),
            torch.empty(groups, *blocks, dtype=scale_dtype),
            format,
            torch.empty(2, groups, blocks[1]) if dtype == FP8 else None,
        )


def normal_call(
    spec: LinearSpec, tokens: int, generator: torch.Generator, dtype: torch.dtype = torch.bfloat16
) -> LinearArgs:
    """Normal values that keep unit variance, and scales that use their whole mantissa."""
    pattern, device, spread = meta_layer(spec), generator.device, FP8_MAX / 4

    def normal(size: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(size, generator=generator, device=device)

    x, x_scale = normal((tokens, spec.groups, spec.k)), None
    if dtype == FP8:
        x, x_scale = to_fp8(x, spec.format)
    scale = torch.rand(pattern.weight_scale.shape, generator=generator, device=device) + 0.5
    return pattern._replace(
        x=x.to(dtype).contiguous(),
        x_scale=x_scale,
        weight=normal(pattern.weight.shape).mul_(spread).clamp_(-FP8_MAX, FP8_MAX).to(FP8),
        weight_scale=scales_like(spec.format, scale, scale / (spread * spec.k**0.5)),
    )


def exact_call(pattern: LinearArgs, tokens: int, generator: torch.Generator) -> LinearArgs:
    """Like the pattern in all but its batch size and its values."""
    _, k, format, groups = pattern.spec

    def uniform(like: torch.Tensor | None, *size: int) -> torch.Tensor | None:
        values = torch.rand(size, generator=generator, device=generator.device) + 0.5
        return None if like is None else values.to(like.dtype)

    weight, weight_scale = exact_weights(format, pattern.weight, pattern.weight_scale, generator)
    x, x_scale = exact_activations(tokens * groups, k, generator).view(tokens, groups, k), None
    if pattern.x_scale is not None:
        x, x_scale = to_fp8(x, format)
        x_scale = stored_like(pattern.x_scale.new_empty(x_scale.shape), x_scale)
    return LinearArgs(
        x.to(pattern.x.dtype).contiguous(),
        weight,
        weight_scale,
        format,
        x_scale,
        uniform(pattern.bias, groups, pattern.spec.n),
        uniform(pattern.row_scale, tokens, groups),
    )
