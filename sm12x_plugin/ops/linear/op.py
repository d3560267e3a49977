"""Runs a validated call under a plan, and describes the op to the checks and the benchmarks."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from sm12x_plugin.ops.base import GemmOp, Work
from sm12x_plugin.ops.linear import synthetic
from sm12x_plugin.ops.linear.args import Batch, LinearArgs
from sm12x_plugin.ops.linear.pipeline import Scratch, launches, scratch_for
from sm12x_plugin.ops.linear.plan import Plan, schedule
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch
from sm12x_plugin.runtime.schedules import Schedule


def execute(call: LinearArgs, out: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Run a batch that is not empty, under any plan. `out` aliases nothing."""
    replay.run(_launches, out.device, plan, out, *scratch_for(call, out, plan), *call)
    return out


def _launches(device: Device, plan: Plan, out: torch.Tensor, *fields: Any) -> list[Launch]:
    count = len(Scratch._fields)
    return launches(LinearArgs(*fields[count:]), out, plan, device, Scratch(*fields[:count]))


def signature(call: LinearArgs, dtype: torch.dtype) -> Hashable:
    """Return a key that is equal for calls that run the same kernels, whatever their batch size."""
    x, weight, scale, format, *optional = call
    return (
        (weight.dtype, weight.shape, weight.stride(), scale.dtype, scale.shape, scale.stride()),
        (x.dtype, x.device, x.shape[-1], format, dtype),
        (x.data_ptr() % 16, weight.data_ptr() % 16, scale.data_ptr() % 4),
        *[stride % 16 == 0 for stride in x.stride()],
        *[t if t is None else t.dtype for t in optional],
    )


class LinearOp(GemmOp[LinearArgs, Batch]):
    """The dense op, for grouped calls like `pattern`."""

    spec: LinearSpec

    def __init__(
        self, pattern: LinearArgs, dtype: torch.dtype, out: torch.Tensor | None = None
    ) -> None:
        super().__init__(pattern.spec, pattern, pattern.weight, pattern.weight_scale)
        self.dtype, self.out = dtype, out

    @classmethod
    def of(cls, spec: LinearSpec, dtype: torch.dtype = torch.bfloat16) -> "LinearOp":
        return cls(synthetic.meta_layer(spec, dtype), dtype)

    def schedule(self, device: Device) -> Schedule[Plan]:
        return schedule(self.spec, device)

    def launches(self, plan: Plan, device: Device) -> list[Launch]:
        # Two tokens have the strides of them all, and need next to no scratch.
        call = self.pattern.first_tokens(2)
        out = call.new_output(self.dtype) if self.out is None else self.out[:2]
        return launches(call, out, plan, device)

    def run(
        self, weights: LinearArgs, batch: Batch, plan: Plan, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        call = weights.on(batch)
        return execute(call, call.new_output(self.dtype) if out is None else out, plan)

    def reference(
        self, weights: LinearArgs, batch: Batch, plan: Plan | None = None
    ) -> torch.Tensor:
        return reference_linear(weights.on(batch), self.dtype, bool(plan and plan.block_scaled_mma))

    def exact_weights(self, generator: torch.Generator) -> LinearArgs:
        return synthetic.exact_layer(self.pattern, generator)

    def exact_batch(self, weights: LinearArgs, plan: Plan, generator: torch.Generator) -> Batch:
        # A full tile of tokens and a partial one.
        return synthetic.exact_batch(weights, plan.m + 1, generator)

    def copy(self, weights: LinearArgs) -> LinearArgs:
        return weights._replace(weight=weights.weight.clone())

    def weights(self, generator: torch.Generator) -> LinearArgs:
        return synthetic.normal_call(self.spec, 1, generator)

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[Batch]:
        size, device = (tokens, self.spec.groups, self.spec.k), generator.device
        x = torch.randn(size, generator=generator, device=device, dtype=self.dtype)
        return itertools.repeat(synthetic.batch_like(self.pattern, x, generator))

    def work(self, batch: Batch) -> Work:
        n, k, _, groups = self.spec
        rows = len(batch.x) * groups
        return Work(self.weight_bytes, rows * (n + k) * self.dtype.itemsize, 2 * rows * n * k)
