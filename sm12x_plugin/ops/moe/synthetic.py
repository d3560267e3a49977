"""Made-up layers and batches, for checks and benchmarks.

A meta layer's tensors have only shapes and dtypes. It, or a real layer, is the pattern that
`normal_layer` and `exact_layer` fill with values.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sm12x_plugin.core.formats import Block
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.samples import (
    UNIT,
    exact_activations,
    fill_matrix,
    normal_weights,
    poisoned_like,
)
from sm12x_plugin.runtime.dtypes import STORAGE
from sm12x_plugin.runtime.launch import ceil_div

# Makes weights, scales and any global scales that are like the three it is given.
_Weights = Callable[..., Sequence[Any]]


def meta_layer(spec: MoeSpec, scale_dtype: torch.dtype | None = None) -> MoeWeights:
    format = spec.format
    scales = scale_dtype or (STORAGE[format.scale] if format.microscaled else torch.float32)

    def empty(*size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    def weight(rows: int, columns: int) -> torch.Tensor:
        return empty(spec.experts, rows, format.bytes_for(columns), dtype=STORAGE[format.element])

    def scale(rows: int, columns: int, block: Block | None) -> torch.Tensor:
        size: tuple[int, ...] = (rows, 1) if format.activations == "token" else ()
        if block:
            size = (ceil_div(rows, block[0]), ceil_div(columns, block[1]))
        return empty(spec.experts, *size, dtype=scales)

    w13, w2 = (2 * spec.inner, spec.hidden), (spec.hidden, spec.inner)
    return MoeWeights(
        weight(*w13),
        weight(*w2),
        scale(*w13, format.block),
        scale(*w2, spec.down_format.block),
        format,
        activation=spec.activation,
        down_block=spec.down_block,
        a1_scale=empty() if format.static else None,
        a2_scale=empty() if format.static else None,
        expert_map=empty(spec.global_experts, dtype=torch.int32) if spec.global_experts else None,
        w13_global_scale=empty(spec.experts, 2) if format.is_nvfp4 else None,
        w2_global_scale=empty(spec.experts) if format.is_nvfp4 else None,
    )


def normal_layer(pattern: MoeWeights, generator: torch.Generator) -> MoeWeights:
    weights = functools.partial(normal_weights, pattern.format, generator)
    return _fill(pattern, weights, (0.0123, 0.103), generator.device)


def probed(experts: int) -> list[int]:
    """Return the experts to check: the last, with the largest offset, the first and others."""
    last = experts - 1
    return list(dict.fromkeys([last, 0, *(last * part // 7 for part in range(1, 7))]))


def exact_layer(
    pattern: MoeWeights, generator: torch.Generator, experts: Sequence[int] | None = None
) -> MoeWeights:
    """Make up exact weights for these experts, or for all. A read of any other gives NaN.

    With `exact_activations`, every gate and up sum is exact in any order and on any tensor core.
    No rounding then tips an FP8 value of h, so a tight comparison raises no false alarm.
    """
    spec = pattern.spec(1)

    def weights(*likes: Any) -> list[Any]:
        tensors = [poisoned_like(like, generator.device) for like in likes]
        is_first = likes[0] is pattern.w13
        format = spec.format if is_first else spec.down_format
        for turn, expert in enumerate(experts or range(spec.experts)):
            matrix = (None if tensor is None else tensor[expert] for tensor in tensors)
            fill_matrix(format, generator, *matrix, turn=turn, for_exact_activations=is_first)
        return tensors

    return _fill(pattern, weights, (0.93 * UNIT, 0.23), generator.device)


def exact_batch(layer: MoeWeights, like: Batch, routes: int, generator: torch.Generator) -> Batch:
    """Make up a batch: over half of `routes` to one expert, a few to others, some nowhere."""
    device, top_k = generator.device, like.topk_ids.shape[1]
    spec = layer.spec(top_k)
    last, *others = (layer.num_ids - spec.experts + each for each in probed(spec.experts))
    # Id 0 is on another rank, if there are any.
    others += [-1, 0] if layer.num_ids > spec.experts else [-1]
    cycle = [last, *(id for other in others for id in (other, last))]
    tokens = ceil_div(max(routes + 2, len(cycle)), top_k) + 1
    ids = torch.tensor(cycle, dtype=like.topk_ids.dtype, device=device)
    ids = ids.repeat(ceil_div(tokens * top_k, len(cycle)))[: tokens * top_k].view(tokens, top_k)
    weights = None
    if like.topk_weights is not None:
        weights = torch.rand(ids.shape, generator=generator, device=device, dtype=torch.float32)
        weights = (weights + 0.5).to(like.topk_weights.dtype)
    x = exact_activations(spec.format, tokens, spec.hidden, generator, layer.a1_scale)
    return Batch(x.to(like.x.dtype), weights, ids)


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
    w13, w13_scale, w13_global = weights(pattern.w13, pattern.w13_scale, pattern.w13_global_scale)
    w2, w2_scale, w2_global = weights(pattern.w2, pattern.w2_scale, pattern.w2_global_scale)
    return dataclasses.replace(
        pattern,
        w13=w13,
        w2=w2,
        w13_scale=w13_scale,
        w2_scale=w2_scale,
        w13_global_scale=w13_global,
        w2_global_scale=w2_global,
        a1_scale=static(pattern.a1_scale, statics[0]),
        a2_scale=static(pattern.a2_scale, statics[1]),
        expert_map=expert_map,
    )
