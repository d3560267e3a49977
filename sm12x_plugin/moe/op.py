"""Run a validated call under a plan, and compile ahead for the batch sizes still to come."""

from collections.abc import Hashable

import torch

from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.moe.pipeline import Pipeline
from sm12x_plugin.moe.plan import Plan, reachable_plans
from sm12x_plugin.moe.scratch import scratch_bytes
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.launch import alignment, on_device

_warm: set[Hashable] = set()


def execute(
    layer: MoeWeights,
    batch: Batch,
    out: torch.Tensor,
    plan: Plan,
    memory: torch.Tensor | None = None,
) -> torch.Tensor:
    """Any plan gives the right result for any batch that is not empty.

    `memory` is uint8 scratch of at least `scratch_bytes`, apart from every other tensor.
    """
    with on_device(out.device):
        for launch in pipeline(layer, batch, out, memory).launches(plan, device_of(out.device)):
            launch.run()
    return out


def warm_up(layer: MoeWeights, batch: Batch, out: torch.Tensor) -> None:
    """Compile every plan for calls like this one, unless that has been done. Launches nothing."""
    key = (signature(layer, batch), alignment(out))
    if key in _warm:
        return
    device = device_of(out.device)
    steps = pipeline(layer, batch, out)
    with on_device(out.device):
        for plan in reachable_plans(steps.shape, device):
            for launch in steps.launches(plan, device):
                launch.compile()
    _warm.add(key)


def signature(layer: MoeWeights, batch: Batch) -> Hashable:
    """Equal for calls that run the same compiled kernels, whatever their batch size."""
    x, weights, ids = batch
    scales = (layer.w13_scale, layer.w2_scale, layer.a1_scale, layer.a2_scale)
    tensors = (layer.w13, layer.w2, *scales, layer.expert_map)
    return (
        tuple(None if t is None else (t.dtype, t.shape, t.stride()) for t in tensors),
        (layer.block, layer.down_block, layer.per_token, layer.activation, layer.weight_gate_up),
        (layer.output_scale is None, layer.global_experts),
        (x.device, x.dtype, ids.dtype, ids.shape[1], None if weights is None else weights.dtype),
        tuple(alignment(t) for t in (x, layer.w13, layer.w2, layer.w13_scale, layer.w2_scale)),
    )


def pipeline(
    layer: MoeWeights, batch: Batch, out: torch.Tensor, memory: torch.Tensor | None = None
) -> Pipeline:
    if memory is None:
        tokens, top_k = batch.topk_ids.shape
        size = scratch_bytes(layer.shape(top_k), tokens, out.dtype)
        memory = torch.empty(size, dtype=torch.uint8, device=out.device)
    return Pipeline(layer, batch, out, memory)
