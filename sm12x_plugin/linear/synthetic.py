"""Made-up calls, for checks and benchmarks."""

import torch

from sm12x_plugin.core.formats import FP8_BLOCK
from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.runtime.dtypes import FP8, FP8_MAX, PACKED_UE8M0, scale_dtypes
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.verify.exact import exact_activations, fill_matrix, poisoned_like, scales_as
from sm12x_plugin.verify.reference import to_fp8


def meta_layer(
    spec: LinearSpec, dtype: torch.dtype = torch.bfloat16, scale_dtype: torch.dtype | None = None
) -> LinearArgs:
    """A call whose tensors have only shapes and dtypes. `dtype` is x's, and may be e4m3."""
    (n, k, format, groups), block = spec, spec.block
    blocks = ceil_div(n, block[0]), ceil_div(k, block[1])
    usual = torch.float32 if torch.float32 in scale_dtypes(format) else torch.uint8
    with torch.device("meta"):
        return LinearArgs(
            torch.empty(2, groups, k, dtype=dtype),
            torch.empty(groups, n, k, dtype=FP8),
            torch.empty(groups, *blocks, dtype=scale_dtype or usual),
            format,
            torch.empty(2, groups, blocks[1], dtype=usual) if dtype == FP8 else None,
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
        x_scale = _as(pattern.weight_scale.dtype, x_scale)
    scale = torch.rand(pattern.weight_scale.shape, generator=generator, device=device) + 0.5
    return pattern._replace(
        x=x.to(dtype).contiguous(),
        x_scale=x_scale,
        weight=normal(pattern.weight.shape).mul_(spread).clamp_(-FP8_MAX, FP8_MAX).to(FP8),
        weight_scale=scales_as(
            spec.format, pattern.weight_scale.dtype, scale / (spread * spec.k**0.5)
        ),
    )


def exact_layer(pattern: LinearArgs, generator: torch.Generator) -> LinearArgs:
    """The pattern with other weights and bias."""
    weight, scale = (poisoned_like(each, generator.device) for each in pattern[1:3])
    for group in range(len(weight)):
        rows = scale[group].flatten(0, -2)  # Of swizzled scales, a copy.
        own = rows[: weight.shape[1]] if pattern.is_swizzled else rows
        fill_matrix(pattern.format, weight[group], own, generator, turn=group)
        if pattern.is_swizzled:
            scale[group] = rows.view(scale.shape[1:])
    bias = _uniform(pattern.bias, weight.shape[:2], generator)
    return pattern._replace(weight=weight, weight_scale=scale, bias=bias)


def exact_batch(pattern: LinearArgs, tokens: int, generator: torch.Generator) -> Batch:
    _, k, format, groups = pattern.spec
    x = exact_activations(format, tokens * groups, k, generator).view(tokens, groups, k)
    return batch_like(pattern, x, generator)


def batch_like(pattern: LinearArgs, x: torch.Tensor, generator: torch.Generator) -> Batch:
    """x in the form that the pattern has it. Block scales lie by column, as CUTLASS needs them."""
    x_scale = None
    if pattern.x_scale is not None:
        x, x_scale = to_fp8(x, pattern.format)
        x_scale = _as(pattern.x_scale.dtype, x_scale)
        if not pattern.format.microscaled:
            by_column = x_scale.permute(2, 1, 0).clone(memory_format=torch.contiguous_format)
            x_scale = by_column.permute(2, 1, 0)
    row_scale = _uniform(pattern.row_scale, x.shape[:2], generator)
    return Batch(x.to(pattern.x.dtype).contiguous(), x_scale, row_scale)


def _as(dtype: torch.dtype, scale: torch.Tensor) -> torch.Tensor:
    if dtype == PACKED_UE8M0:
        scale = torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4), value=1)
    return scales_as(FP8_BLOCK, dtype, scale)


def _uniform(
    like: torch.Tensor | None, size: torch.Size, generator: torch.Generator
) -> torch.Tensor | None:
    if like is None:
        return None
    return (torch.rand(size, generator=generator, device=generator.device) + 0.5).to(like.dtype)
