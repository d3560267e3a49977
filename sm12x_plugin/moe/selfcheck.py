"""Compare each kernel variant with the reference, on the card that is about to run it."""

from typing import NamedTuple

import torch

from sm12x_plugin.common.device import device_of
from sm12x_plugin.common.launch import ceil_div
from sm12x_plugin.moe.execute import execute
from sm12x_plugin.moe.layer import Batch, Layer
from sm12x_plugin.moe.plan import Plan, reachable_plans
from sm12x_plugin.moe.reference import reference_moe
from sm12x_plugin.moe.synthetic import exact_activations, exact_layer

# On exact inputs only the output's own rounding differs: 2 ** -8 a value in bfloat16.
TOLERANCE = 0.02


class Verdict(NamedTuple):
    plan: Plan
    error: float
    # Why the variant did not run at all.
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE

    def __str__(self) -> str:
        return f"{self.plan}: {self.failure or f'error {self.error:.2g}, limit {TOLERANCE}'}"


class Audit(NamedTuple):
    verdicts: list[Verdict]
    # For each plan that the planner can choose, the variant that passed, if one did.
    trusted: dict[Plan, Plan]


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative L2 error of a row. One figure for the batch would hide a bad row."""
    distance = (actual.double() - expected.double()).norm(dim=1)
    relative = torch.where(distance == 0, 0, distance / expected.double().norm(dim=1))
    return relative.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def audit(layer: Layer, batch: Batch) -> Audit:
    """Compile and check every variant that calls like this one can reach.

    The arguments are only patterns: the values are made up, as an engine's may not be loaded
    yet. Where the block-scaled MMA fails, the same plan is tried with the plain one.
    """
    device = batch.x.device
    generator = torch.Generator(device).manual_seed(0)
    layer = exact_layer(layer, generator)
    result = Audit([], {})
    for plan in reachable_plans(layer.shape(batch.topk_ids.shape[1]), device_of(device)):
        probe = _probe_batch(layer, batch, plan, generator)
        expected = reference_moe(layer, probe)
        for variant in dict.fromkeys([plan, plan._replace(block_scaled_mma=False)]):
            result.verdicts.append(_compare(layer, probe, variant, expected))
            if result.verdicts[-1].passed:
                result.trusted[plan] = variant
                break
    return result


def _compare(layer: Layer, batch: Batch, plan: Plan, expected: torch.Tensor) -> Verdict:
    try:
        actual = execute(layer, batch, torch.full_like(expected, torch.nan), plan)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher share no exception type.
        last_line = str(error).strip().rpartition("\n")[2]
        return Verdict(plan, torch.inf, f"{type(error).__name__}: {last_line}")
    return Verdict(plan, worst_row_error(actual, expected))


def _probe_batch(layer: Layer, like: Batch, plan: Plan, generator: torch.Generator) -> Batch:
    """Routes that give one expert a full and a partial tile, two a few rows, and some none."""
    device, top_k = generator.device, like.topk_ids.shape[1]
    shape = layer.shape(top_k)
    last = (shape.global_experts or shape.experts) - 1
    cycle = [last, max(0, last - shape.experts // 2), last, -1, last, 0, last]
    tokens = ceil_div(len(cycle) if plan.decode else 2 * plan.gate_up.m + len(cycle), top_k) + 1
    ids = torch.tensor(cycle, dtype=like.topk_ids.dtype, device=device)
    ids = ids.repeat(ceil_div(tokens * top_k, len(cycle)))[: tokens * top_k].view(tokens, top_k)
    weights = None
    if like.topk_weights is not None:
        weights = torch.rand(ids.shape, generator=generator, device=device, dtype=torch.float32)
        weights = (weights + 0.5).to(like.topk_weights.dtype)
    return Batch(exact_activations(tokens, shape.hidden, generator).to(like.x.dtype), weights, ids)
