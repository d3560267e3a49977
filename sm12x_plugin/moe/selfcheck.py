"""Compare each kernel variant with the reference, on the card that is about to run it."""

import functools

import torch

from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.moe.op import execute
from sm12x_plugin.moe.plan import Plan, reachable_plans
from sm12x_plugin.moe.reference import reference_moe
from sm12x_plugin.moe.synthetic import exact_layer
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.verify.exact import exact_activations
from sm12x_plugin.verify.selfcheck import CheckReport


def audit(layer: MoeWeights, batch: Batch, plans: list[Plan] | None = None) -> CheckReport:
    """Compile and check these variants, or else all that calls like this one can reach.

    The arguments are only patterns: the values are made up, as an engine's may not be loaded.
    """
    device = batch.x.device
    generator = torch.Generator(device).manual_seed(0)
    layer = exact_layer(layer, generator)
    result = CheckReport([], {})
    for plan in plans or reachable_plans(layer.shape(batch.topk_ids.shape[1]), device_of(device)):
        probe = _probe_batch(layer, batch, plan, generator)
        result.judge(plan, functools.partial(_run, layer, probe), reference_moe(layer, probe))
    return result


def _run(layer: MoeWeights, batch: Batch, plan: Plan) -> torch.Tensor:
    return execute(layer, batch, torch.full_like(batch.x, torch.nan), plan)


def _probe_batch(layer: MoeWeights, like: Batch, plan: Plan, generator: torch.Generator) -> Batch:
    """Routes that give one expert a full and a partial tile, two a few rows, and some none."""
    device, top_k = generator.device, like.topk_ids.shape[1]
    shape = layer.shape(top_k)
    last = layer.num_ids - 1
    cycle = [last, max(0, last - shape.experts // 2), last, -1, last, 0, last]
    tokens = ceil_div(len(cycle) if plan.decode else 2 * plan.gate_up.m + len(cycle), top_k) + 1
    ids = torch.tensor(cycle, dtype=like.topk_ids.dtype, device=device)
    ids = ids.repeat(ceil_div(tokens * top_k, len(cycle)))[: tokens * top_k].view(tokens, top_k)
    weights = None
    if like.topk_weights is not None:
        weights = torch.rand(ids.shape, generator=generator, device=device, dtype=torch.float32)
        weights = (weights + 0.5).to(like.topk_weights.dtype)
    x = exact_activations(tokens, shape.hidden, generator, shape.block[1] if shape.block else 128)
    return Batch(x.to(like.x.dtype), weights, ids)
