"""Compares each kernel variant with its op's reference, on the card that is about to run it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.op import Op, Plan
from sm12x_plugin.runtime.schedules import plans_in

# On exact inputs only the output's own rounding differs: 2 ** -8 a value in bfloat16.
TOLERANCE = 0.02


class CheckResult(NamedTuple):
    plan: Plan
    error: float
    # Why the variant did not run at all.
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE

    def __str__(self) -> str:
        return f"{self.plan}: {self.failure or f'error {self.error:.2g}, limit {TOLERANCE}'}"


class CheckReport(NamedTuple):
    results: list[CheckResult]
    # For each plan that the planner can choose, the variant that passed, if one did.
    passed: dict[Plan, Plan]


def self_check(op: Op, device: torch.device, plans: Sequence[Plan] | None = None) -> CheckReport:
    """Compile and check these variants, or else all of the op's, on made-up values."""
    plans = plans_in(op.schedule(device_of(device))) if plans is None else plans
    inputs = op.exact_inputs(plans, torch.Generator(device).manual_seed(0))
    report = CheckReport([], {})
    for plan, (weights, batch) in zip(plans, inputs, strict=True):
        expected = op.reference(weights, batch)
        for variant in dict.fromkeys([plan, plan.fallback()]):
            report.results.append(_compare(op, weights, batch, variant, expected))
            if report.results[-1].passed:
                report.passed[plan] = variant
                break
    return report


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative L2 error of a row. One figure for the batch would hide a bad row."""
    distance = (actual.double() - expected.double()).norm(dim=-1)
    relative = torch.where(distance == 0, 0, distance / expected.double().norm(dim=-1))
    return relative.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def _compare(op: Op, weights: Any, batch: Any, plan: Plan, expected: torch.Tensor) -> CheckResult:
    try:
        actual = op.run(weights, batch, plan, expected.new_full(expected.shape, torch.nan))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher share no exception type.
        last_line = str(error).strip().rpartition("\n")[2]
        return CheckResult(plan, torch.inf, f"{type(error).__name__}: {last_line}")
    return CheckResult(plan, worst_row_error(actual, expected))
