"""Made-up calls, for checks and benchmarks."""

import torch

from sm12x_plugin.core.formats import FP8_BLOCK
from sm12x_plugin.ops.linear.args import Batch, LinearArgs
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.reference import to_fp8
from sm12x_plugin.ops.samples import (
    exact_activations,
    fill_matrix,
    normal_weights,
    poisoned_like,
    scales_as,
)
from sm12x_plugin.runtime.dtypes import FP8, PACKED_SCALES, STORAGE, scale_dtypes
from sm12x_plugin.runtime.launch import ceil_div


def meta_layer(
    spec: LinearSpec, dtype: torch.dtype = torch.bfloat16, scale_dtype: torch.dtype | None = None
) -> LinearArgs:
    """Return a call whose tensors have only shapes and dtypes. `dtype` is x's, and may be e4m3."""
    (n, k, format, groups), block = spec, spec.block
    blocks = ceil_div(n, block[0]), ceil_div(k, block[1])
    usual = torch.float32 if torch.float32 in scale_dtypes(format) else STORAGE[format.scale]
    with torch.device("meta"):
        return LinearArgs(
            torch.empty(2, groups, k, dtype=dtype),
            torch.empty(groups, n, format.bytes_for(k), dtype=STORAGE[format.element]),
            torch.empty(groups, *blocks, dtype=scale_dtype or usual),
            format,
            torch.empty(2, groups, blocks[1], dtype=usual) if dtype == FP8 else None,
            global_scale=torch.empty((), dtype=torch.float32) if format.is_nvfp4 else None,
        )


def normal_call(
    spec: LinearSpec, tokens: int, generator: torch.Generator, dtype: torch.dtype = torch.bfloat16
) -> LinearArgs:
    """Make up a call with normal values, and scales that use their whole mantissa."""
    pattern, size = meta_layer(spec), (tokens, spec.groups, spec.k)
    x, x_scale = torch.randn(size, generator=generator, device=generator.device), None
    if dtype == FP8:
        x, x_scale = to_fp8(x, spec.format)
        x_scale = _as(pattern.weight_scale.dtype, x_scale)
    likes = pattern.weight, pattern.weight_scale, pattern.global_scale
    weight, scale, global_scale = normal_weights(spec.format, generator, *likes)
    return pattern._replace(
        x=x.to(dtype).contiguous(),
        x_scale=x_scale,
        weight=weight,
        weight_scale=scale,
        global_scale=global_scale,
    )


def exact_layer(pattern: LinearArgs, generator: torch.Generator) -> LinearArgs:
    """Return the pattern with weights and a bias whose sums are exact."""
    likes = pattern.weight, pattern.weight_scale, pattern.global_scale
    weight, scale, global_scale = (poisoned_like(like, generator.device) for like in likes)
    for group in range(len(weight)):
        fill_matrix(
            pattern.format, generator, weight[group], scale[group], global_scale, turn=group
        )
    bias = _uniform(pattern.bias, weight.shape[:2], generator)
    return pattern._replace(weight=weight, weight_scale=scale, bias=bias, global_scale=global_scale)


def exact_batch(pattern: LinearArgs, tokens: int, generator: torch.Generator) -> Batch:
    _, k, format, groups = pattern.spec
    x = exact_activations(format, tokens * groups, k, generator).view(tokens, groups, k)
    return batch_like(pattern, x, generator)


def batch_like(pattern: LinearArgs, x: torch.Tensor, generator: torch.Generator) -> Batch:
    """Return x in the pattern's form. Block scales lie by column, as CUTLASS needs them."""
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
    if dtype == PACKED_SCALES:
        scale = torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4), value=1)
    return scales_as(FP8_BLOCK, dtype, scale)


def _uniform(
    like: torch.Tensor | None, size: torch.Size, generator: torch.Generator
) -> torch.Tensor | None:
    if like is None:
        return None
    return (torch.rand(size, generator=generator, device=generator.device) + 0.5).to(like.dtype)
