"""Made-up layers and batches, for checks and benchmarks.

An outline is a layer whose tensors have only shapes and dtypes. It, or a real layer, is the
pattern that `normal_layer` and `exact_layer` fill with values.
"""

import dataclasses
import math
from collections.abc import Callable

import torch

from sm12x_plugin.core.layers import MX_BLOCK
from sm12x_plugin.moe.args import Batch, MoeWeights, Shape
from sm12x_plugin.runtime.dtypes import E2M1_VALUES, FP8, FP8_MAX
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.verify.exact import exact_mx_weights, exact_weights, stored_like

SCHEMES = ("block", "channel", "tensor", "static")
MX_SCHEMES = ("mxfp4", "mxfp8")

_Weights = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def meta_layer(shape: Shape, scheme: str, scale_dtype: torch.dtype = torch.float32) -> MoeWeights:
    """The block scheme takes its blocks from the shape, and 128 x 128 if that has none."""
    block = (shape.block or (128, 128)) if scheme == "block" else None
    if scheme in MX_SCHEMES:
        block, scale_dtype = MX_BLOCK, torch.uint8

    def empty(*size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    def weight(rows: int, columns: int) -> torch.Tensor:
        if scheme == "mxfp4":
            return empty(shape.experts, rows, columns // 2, dtype=torch.uint8)
        return empty(shape.experts, rows, columns, dtype=FP8)

    def scale(rows: int, columns: int, block: tuple[int, int] | None) -> torch.Tensor:
        size: tuple[int, ...] = (rows, 1) if scheme == "channel" else ()
        if block:
            size = (ceil_div(rows, block[0]), ceil_div(columns, block[1]))
        return empty(shape.experts, *size, dtype=scale_dtype)

    w13, w2 = (2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)
    return MoeWeights(
        weight(*w13),
        weight(*w2),
        scale(*w13, block),
        scale(*w2, shape.down_block or block),
        block=block,
        down_block=shape.down_block,
        per_token=scheme not in ("tensor", "static"),
        a1_scale=empty() if scheme == "static" else None,
        a2_scale=empty() if scheme == "static" else None,
        expert_map=empty(shape.global_experts, dtype=torch.int32) if shape.global_experts else None,
    )


def normal_layer(pattern: MoeWeights, generator: torch.Generator) -> MoeWeights:
    """Normal weights, or uniform MXFP4 codes, with uneven scales that keep unit variance."""
    device, spread = generator.device, FP8_MAX / 4

    def weights(like: torch.Tensor, like_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = torch.empty(like.shape, dtype=like.dtype, device=device)
        if like.dtype == FP8:
            for expert in values:
                normal = torch.randn(expert.shape, generator=generator, device=device)
                expert.copy_(normal.mul_(spread).clamp_(-FP8_MAX, FP8_MAX))
            row_norm = spread * math.sqrt(like.shape[2])
        else:
            values.random_(generator=generator)
            row_norm = math.hypot(*E2M1_VALUES) / 4 * math.sqrt(2 * like.shape[2])
        scale = torch.rand(like_scale.shape, generator=generator, device=device) + 0.5
        return values, stored_like(like_scale, scale / row_norm)

    return _fill(pattern, weights, (0.0123, 0.103), device)


def normal_batch(
    shape: Shape, tokens: int, dtype: torch.dtype, generator: torch.Generator
) -> Batch:
    """Normal activations, routed uniformly."""
    device, experts = generator.device, shape.global_experts or shape.experts
    x = torch.randn(tokens, shape.hidden, generator=generator, device=device, dtype=dtype)
    logits, ids = torch.randn(tokens, experts, generator=generator, device=device).topk(shape.top_k)
    return Batch(x, logits.softmax(1), ids.int())


def exact_layer(pattern: MoeWeights, generator: torch.Generator) -> MoeWeights:
    """Small integer weights and short scales, in about the memory of one expert.

    With `exact_activations`, every gate and up sum is exact in any order and on any tensor core.
    No rounding then tips an FP8 value of h, so a tight comparison raises no false alarm.
    """

    def weights(like: torch.Tensor, like_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if pattern.block == MX_BLOCK:
            return exact_mx_weights(like, like_scale, generator)
        values, scale = exact_weights(like, like_scale, generator)
        return values, stored_like(like_scale, scale)

    return _fill(pattern, weights, (7 / FP8_MAX, 0.25), generator.device)


def _fill(
    pattern: MoeWeights, weights: _Weights, statics: tuple[float, float], device: torch.device
) -> MoeWeights:
    def static(like: torch.Tensor | None, value: float) -> torch.Tensor | None:
        return None if like is None else torch.full_like(like, value, device=device)

    expert_map = None
    if pattern.expert_map is not None:
        # This rank holds the last experts.
        experts, ids = pattern.w2.shape[0], pattern.expert_map.numel()
        local = torch.arange(experts - ids, experts, device=device, dtype=pattern.expert_map.dtype)
        expert_map = local.clamp(min=-1)
    w13, w13_scale = weights(pattern.w13, pattern.w13_scale)
    w2, w2_scale = weights(pattern.w2, pattern.w2_scale)
    return dataclasses.replace(
        pattern,
        w13=w13,
        w2=w2,
        w13_scale=w13_scale,
        w2_scale=w2_scale,
        a1_scale=static(pattern.a1_scale, statics[0]),
        a2_scale=static(pattern.a2_scale, statics[1]),
        expert_map=expert_map,
    )
