"""Runs a MoE block under a plan, and describes the op to the checks and the benchmarks."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from sm12x_plugin.core.spec import MODEL_ROUTING
from sm12x_plugin.ops.base import GemmOp, Work
from sm12x_plugin.ops.moe import op as moe
from sm12x_plugin.ops.moe import routes
from sm12x_plugin.ops.moe.args import MoeWeights
from sm12x_plugin.ops.moe_block import pipeline, synthetic
from sm12x_plugin.ops.moe_block.args import BlockWeights, RouterWeights, Tokens
from sm12x_plugin.ops.moe_block.plan import Plan, planned, schedule
from sm12x_plugin.ops.moe_block.reference import reference_block
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch
from sm12x_plugin.runtime.schedules import Schedule, plan_at

_EXPERT_FIELDS = len(dataclasses.fields(MoeWeights))


def execute(
    weights: BlockWeights,
    batch: Tokens,
    out: torch.Tensor,
    plan: Plan,
    memory: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run a batch that is not empty, under any plan. `memory` is uint8 scratch."""
    if memory is None:
        memory = _scratch(weights, batch.x)
    router, *layers = weights
    fields = (value for layer in layers for value in vars(layer).values())
    replay.run(_launches, out.device, plan, out, memory, *batch, *router, *fields)
    return out


def signature(weights: BlockWeights, batch: Tokens) -> Hashable:
    """Return a key that is equal for calls that run the same kernels, whatever their batch size."""
    (router, *layers), (x, *rows) = weights, batch
    return (
        router[:2],
        tuple(None if t is None else (t.dtype, t.shape, t.data_ptr() % 16) for t in router[2:]),
        tuple(map(moe.layer_signature, layers)),
        (x.device, x.dtype, x.shape[1], x.data_ptr() % 16),
        tuple(None if t is None else t.dtype for t in rows),
    )


def _scratch(weights: BlockWeights, x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(pipeline.layout(weights.spec, len(x))[-1].end, dtype=torch.uint8)


def _launches(
    device: Device, plan: Plan, out: torch.Tensor, memory: torch.Tensor, *fields: Any
) -> list[Launch]:
    """Put a call's tuples together again, which `replay` has taken field by field."""
    rest = iter(fields)
    batch = Tokens._make(itertools.islice(rest, len(Tokens._fields)))
    router = RouterWeights._make(itertools.islice(rest, len(RouterWeights._fields)))
    experts = MoeWeights(*itertools.islice(rest, _EXPERT_FIELDS))
    weights = BlockWeights(router, experts, MoeWeights(*rest))
    return pipeline.launches(weights, batch, out, memory, plan, device)


class MoeBlockOp(GemmOp[BlockWeights, Tokens]):
    """The MoE block op, for calls with weights like `pattern` and batches like `like`."""

    spec: MoeBlockSpec

    def __init__(self, pattern: BlockWeights, like: Tokens) -> None:
        def stored(layer: MoeWeights) -> list[torch.Tensor]:
            return [layer.w13, layer.w2, layer.w13_scale, layer.w2_scale]

        dense = [pattern.router.weight, *stored(pattern.shared)]
        super().__init__(pattern.spec, pattern, *stored(pattern.experts), *dense)
        self.like, self._dense_bytes = like, sum(tensor.nbytes for tensor in dense)

    @classmethod
    def of(cls, spec: MoeBlockSpec, dtype: torch.dtype = torch.bfloat16) -> "MoeBlockOp":
        return cls(*synthetic.meta_block(spec))

    def schedule(self, device: Device) -> Schedule[Plan]:
        return schedule(self.spec, device)

    def rivals(self, device: Device, tokens: int) -> list[Plan]:
        """Return the plans with 16-bit and with FP8 activations, for experts in an MX format."""
        return [plan_at(planned(self.spec, device, each), tokens) for each in (False, True)]

    def launches(self, plan: Plan, device: Device) -> list[Launch]:
        x = self.like.x
        return pipeline.launches(
            self.pattern, self.like, x, _scratch(self.pattern, x), plan, device
        )

    def run(
        self, weights: BlockWeights, batch: Tokens, plan: Plan, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        return execute(weights, batch, torch.empty_like(batch.x) if out is None else out, plan)

    def reference(
        self, weights: BlockWeights, batch: Tokens, plan: Plan | None = None
    ) -> torch.Tensor:
        return reference_block(weights, batch, plan and plan.experts)

    def exact_weights(self, generator: torch.Generator) -> BlockWeights:
        return synthetic.exact_block(self.pattern, generator)

    def exact_batch(self, weights: BlockWeights, plan: Plan, generator: torch.Generator) -> Tokens:
        # Ten tokens fill more than a tile of the shared expert's.
        return synthetic.exact_tokens(
            self.spec, self.like, 4 if plan.experts.decode else 10, generator
        )

    def copy(self, weights: BlockWeights) -> BlockWeights:
        """Copy nothing. An engine's block has only its own weights, and both are to be as warm."""
        return weights

    def weights(self, generator: torch.Generator) -> BlockWeights:
        return synthetic.normal_block(self.pattern, generator)

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[Tokens]:
        """Make up each batch afresh, so that the router sends it to other experts."""
        while True:
            yield synthetic.normal_tokens(self.spec, self.like, tokens, generator)

    def work(self, batch: Tokens) -> Work:
        """Count the experts that a model's router would choose, without asking this one's."""
        (experts, _, shared), tokens = self.spec, len(batch.x)
        call = tokens, self.spec.scores, experts.top_k, torch.Generator().manual_seed(0)
        share = sum(routes.draw(MODEL_ROUTING, *call).unique().numel() for _ in range(8)) / 8
        read = (self.weight_bytes - self._dense_bytes) * share / self.spec.scores
        inner = experts.top_k * experts.inner + shared.inner
        operations = 2 * tokens * experts.hidden * (3 * inner + self.spec.scores)
        return Work(self._dense_bytes + read, 2 * batch.x.nbytes, operations)
