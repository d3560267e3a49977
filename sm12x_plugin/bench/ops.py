"""A model's layer as made-up tensors. The two ops' cases have the same methods."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from sm12x_plugin.bench.floor import Work
from sm12x_plugin.linear import args as linear_call
from sm12x_plugin.linear import op as linear_execute
from sm12x_plugin.linear import pipeline as linear_pipeline
from sm12x_plugin.linear import plan as linear_plan
from sm12x_plugin.linear import selfcheck as linear_selfcheck
from sm12x_plugin.linear import synthetic as linear_synthetic
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.linear.reference import reference_linear
from sm12x_plugin.moe import op, plan, selfcheck, synthetic
from sm12x_plugin.moe.args import Batch, MoeWeights, Shape
from sm12x_plugin.moe.reference import reference_moe
from sm12x_plugin.moe.validate import parse_activation
from sm12x_plugin.policy.layers import SCHEME_NAMES, LinearLayer, ModelLayer, MoeLayer
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.dtypes import scale_values
from sm12x_plugin.runtime.launch import Launch
from sm12x_plugin.verify.selfcheck import CheckReport

DTYPE = torch.bfloat16


class MoeCase:
    op, planner = "moe", plan

    def __init__(self, layer: MoeLayer) -> None:
        shape = Shape(*layer[:4], layer.scheme.block)
        self.pattern = dataclasses.replace(
            synthetic.meta_layer(shape, SCHEME_NAMES[layer.scheme.format]),
            activation=parse_activation(layer.activation, layer.limit, None, None),
        )
        self.layer, self.name, self.shape = layer, layer.name, self.pattern.shape(layer.top_k)
        tensors = self.pattern.w13, self.pattern.w2, self.pattern.w13_scale, self.pattern.w2_scale
        self.weight_bytes = sum(tensor.nbytes for tensor in tensors)

    def weights(self, generator: torch.Generator) -> MoeWeights:
        made = synthetic.normal_layer(self.pattern, generator)
        if self.layer.scheme.ue8m0:
            _round_to_powers_of_2(made.w13_scale, made.w2_scale)
        return made

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[Batch]:
        """Each is routed afresh, and then moved onto the experts that have been idle longest."""
        x, experts = _normal(generator, tokens, self.shape.hidden), self.shape.experts
        rank = torch.arange(1, experts + 1, device=generator.device)
        popularity = 1 / rank if routing == "skewed" else torch.ones_like(rank, dtype=torch.float32)
        idle = torch.randperm(experts, generator=generator, device=generator.device)
        while True:
            drawn = popularity.repeat(tokens, 1).multinomial(self.shape.top_k, generator=generator)
            used, ids = drawn.unique(return_inverse=True)
            weights = _normal(generator, *ids.shape).float().div(2).softmax(1)
            yield Batch(x, weights, idle[ids].int())
            idle = idle.roll(-len(used))

    def weight_bytes_read(self, batch: Batch) -> float:
        return self.weight_bytes * batch.topk_ids.unique().numel() / self.shape.experts

    def work(self, batch: Batch) -> Work:
        products = batch.topk_ids.numel() * 3 * self.shape.hidden * self.shape.inner
        return Work(self.weight_bytes_read(batch) + 2 * batch.x.nbytes, 2 * products)

    def run(self, weights: MoeWeights, batch: Batch, plan: Any) -> torch.Tensor:
        return op.execute(weights, batch, torch.empty_like(batch.x), plan)

    def reference(self, weights: MoeWeights, batch: Batch) -> torch.Tensor:
        return reference_moe(weights, batch)

    def audit(self, plans: list[Any], device: torch.device) -> CheckReport:
        like = synthetic.normal_batch(self.shape, 1, DTYPE, torch.Generator(device))
        return selfcheck.audit(self.pattern, like, plans)

    def launches(self, plan: Any, device: Device) -> list[Launch]:
        """On tensors without memory: only to be compiled."""
        with torch.device("meta"):
            x, routes = torch.empty(2, self.shape.hidden, dtype=DTYPE), (2, self.shape.top_k)
            batch = Batch(x, torch.empty(routes), torch.empty(routes, dtype=torch.int32))
        return op.pipeline(self.pattern, batch, x).launches(plan, device)


class LinearCase:
    op, planner = "linear", linear_plan

    def __init__(self, layer: LinearLayer) -> None:
        block = layer.scheme.block or (128, 128)
        self.shape = linear_call.Shape(layer.n, layer.k, block, layer.groups)
        self.layer, self.name = layer, self.shape.name
        self.pattern = linear_synthetic.meta_layer(self.shape, DTYPE)
        self.weight_bytes = self.pattern.weight.nbytes + self.pattern.weight_scale.nbytes

    def weights(self, generator: torch.Generator) -> LinearArgs:
        made = linear_synthetic.normal_call(self.shape, 1, generator)
        if self.layer.scheme.ue8m0:
            _round_to_powers_of_2(made.weight_scale)
        return made

    def batches(
        self, tokens: int, routing: str, generator: torch.Generator
    ) -> Iterator[torch.Tensor]:
        return itertools.repeat(_normal(generator, tokens, self.shape.groups, self.shape.k))

    def weight_bytes_read(self, x: torch.Tensor) -> float:
        return self.weight_bytes

    def work(self, x: torch.Tensor) -> Work:
        n, k, _, groups = self.shape
        rows = len(x) * groups
        return Work(self.weight_bytes + rows * (n + k) * DTYPE.itemsize, 2 * rows * n * k)

    def run(self, weights: LinearArgs, x: torch.Tensor, plan: Any) -> torch.Tensor:
        call = weights._replace(x=x)
        return linear_execute.execute(call, call.new_output(DTYPE), plan)

    def reference(self, weights: LinearArgs, x: torch.Tensor) -> torch.Tensor:
        return reference_linear(weights._replace(x=x), DTYPE)

    def audit(self, plans: list[Any], device: torch.device) -> CheckReport:
        return linear_selfcheck.audit(self.pattern, DTYPE, plans, device)

    def launches(self, plan: Any, device: Device) -> list[Launch]:
        call = self.pattern._replace(x=self.pattern.x.repeat(2, 1, 1))
        return linear_pipeline.launches(call, call.new_output(DTYPE), plan, device)


def case_of(layer: ModelLayer) -> Any:
    return MoeCase(layer) if isinstance(layer, MoeLayer) else LinearCase(layer)


def _normal(generator: torch.Generator, *size: int) -> torch.Tensor:
    return torch.randn(size, generator=generator, device=generator.device, dtype=DTYPE)


def _round_to_powers_of_2(*scales: torch.Tensor) -> None:
    for scale in scales:
        scale.copy_(scale_values(scale.to(torch.float8_e8m0fnu)))
