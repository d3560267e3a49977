"""Runs a validated call under a plan, and describes the op to the checks and the benchmarks."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from sm12x_plugin.ops.base import GemmOp, Work
from sm12x_plugin.ops.moe import routes, synthetic
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.pipeline import Pipeline
from sm12x_plugin.ops.moe.plan import Plan, planned, schedule
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.scratch import scratch_bytes
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch, alignment
from sm12x_plugin.runtime.schedules import Schedule, plan_at


def execute(
    layer: MoeWeights,
    batch: Batch,
    out: torch.Tensor,
    plan: Plan,
    memory: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run a batch that is not empty, under any plan.

    `memory` is uint8 scratch of at least `scratch_bytes`, apart from every other tensor.
    """
    batch = readable(layer, batch)
    if memory is None:
        tokens, top_k = batch.topk_ids.shape
        size = scratch_bytes(layer.spec(top_k), tokens, batch.x.dtype)
        memory = out.new_empty(size, dtype=torch.uint8)
    replay.run(_launches, out.device, plan, out, memory, *batch, *vars(layer).values())
    return out


def readable(layer: MoeWeights, batch: Batch) -> Batch:
    """Return the batch with dense rows, if the GEMMs may read x itself."""
    return batch._replace(x=batch.x.contiguous()) if layer.format.microscaled else batch


def _launches(
    device: Device, plan: Plan, out: torch.Tensor, memory: torch.Tensor, *fields: Any
) -> list[Launch]:
    batch, layer = Batch(*fields[:3]), MoeWeights(*fields[3:])
    return Pipeline(layer, batch, out, memory).launches(plan, device)


def signature(layer: MoeWeights, batch: Batch, out: torch.Tensor) -> Hashable:
    """Return a key that is equal for calls that run the same kernels, whatever their batch size."""
    x, weights, ids = batch
    return (
        layer_signature(layer),
        (x.device, x.dtype, x.shape[1], x.stride(1), alignment(x)),
        (out.dtype, out.stride(-1), alignment(out)),
        (ids.dtype, ids.shape[1], None if weights is None else weights.dtype),
    )


def layer_signature(layer: MoeWeights) -> Hashable:
    """Return a key that is equal for layers that run the same kernels."""
    scales = (layer.w13_scale, layer.w2_scale, layer.a1_scale, layer.a2_scale)
    global_scales = layer.w13_global_scale, layer.w2_global_scale
    tensors = (layer.w13, layer.w2, *scales, *global_scales, layer.expert_map)
    return (
        tuple(None if t is None else (t.dtype, t.shape, t.stride()) for t in tensors),
        (layer.format, layer.down_block, layer.activation, layer.weight_gate_up),
        (layer.output_scale is None, layer.global_experts, layer.up_first),
        tuple(t is None or t.data_ptr() % 16 == 0 for t in tensors[:4]),
    )


class MoeOp(GemmOp[MoeWeights, Batch]):
    """The MoE op, for calls with weights like `pattern` and batches like `like`."""

    spec: MoeSpec
    is_routed = True

    def __init__(self, pattern: MoeWeights, like: Batch, out: torch.Tensor | None = None) -> None:
        stored = pattern.w13, pattern.w2, pattern.w13_scale, pattern.w2_scale
        super().__init__(pattern.spec(like.topk_ids.shape[1]), pattern, *stored)
        self.like, self.out = like, like.x if out is None else out

    @classmethod
    def of(
        cls,
        spec: MoeSpec,
        dtype: torch.dtype = torch.bfloat16,
        scale_dtype: torch.dtype | None = None,
    ) -> "MoeOp":
        x, size = torch.empty(2, spec.hidden, dtype=dtype, device="meta"), (2, spec.top_k)
        weights, ids = (x.new_empty(size, dtype=kind) for kind in (torch.float32, torch.int32))
        return cls(synthetic.meta_layer(spec, scale_dtype), Batch(x, weights, ids))

    def schedule(self, device: Device) -> Schedule[Plan]:
        return schedule(self.spec, device)

    def rivals(self, device: Device, tokens: int) -> list[Plan]:
        """Return the plans with 16-bit and with FP8 activations, for weights in an MX format."""
        choices = (False, True) if self.spec.format.is_mx else ()
        return [plan_at(planned(self.spec, device, each), tokens) for each in choices]

    def launches(self, plan: Plan, device: Device) -> list[Launch]:
        return Pipeline(self.pattern, self.like, self.out).launches(plan, device)

    def run(
        self, weights: MoeWeights, batch: Batch, plan: Plan, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        return execute(weights, batch, torch.empty_like(batch.x) if out is None else out, plan)

    def reference(
        self, weights: MoeWeights, batch: Batch, plan: Plan | None = None
    ) -> torch.Tensor:
        return reference_moe(weights, batch, plan)

    def exact_weights(self, generator: torch.Generator) -> MoeWeights:
        return synthetic.exact_layer(self.pattern, generator, synthetic.probed(self.spec.experts))

    def exact_batch(self, weights: MoeWeights, plan: Plan, generator: torch.Generator) -> Batch:
        # One expert gets a full tile and a partial one.
        count = 0 if plan.decode else 2 * plan.gate_up.m
        return synthetic.exact_batch(weights, self.like, count, generator)

    def copy(self, weights: MoeWeights) -> MoeWeights:
        return dataclasses.replace(weights, w13=weights.w13.clone(), w2=weights.w2.clone())

    def weights(self, generator: torch.Generator) -> MoeWeights:
        return synthetic.normal_layer(self.pattern, generator)

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[Batch]:
        """Route each batch afresh, and move it onto the experts that have been idle longest."""
        (experts, top_k, hidden, *_), device, like = self.spec, generator.device, self.like
        experts = self.spec.global_experts or experts

        def normal(*size: int) -> torch.Tensor:
            return torch.randn(size, generator=generator, device=device, dtype=like.x.dtype)

        x = normal(tokens, hidden)
        idle = torch.randperm(experts, generator=generator, device=device)
        while True:
            drawn = routes.draw(routing, tokens, experts, top_k, generator)
            used, ids = drawn.unique(return_inverse=True)
            weights, ids = normal(*ids.shape).float().div(2).softmax(1), idle[ids]
            given = None if like.topk_weights is None else weights.to(like.topk_weights.dtype)
            # Without a map, the engine marks the routes that other ranks serve.
            yield Batch(x, given, ids.where(ids < self.pattern.num_ids, -1).to(like.topk_ids.dtype))
            idle = idle.roll(-len(used))

    def work(self, batch: Batch) -> Work:
        (experts, _, hidden, inner, *_), ids = self.spec, batch.topk_ids
        read = self.weight_bytes * ids.unique().numel() / (self.spec.global_experts or experts)
        return Work(read, 2 * batch.x.nbytes, 2 * ids.numel() * 3 * hidden * inner)
