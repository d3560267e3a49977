"""How a kernel variant is judged against its op's reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# On exact inputs only the output's own rounding differs: 2 ** -8 a value in bfloat16.
TOLERANCE = 0.02

# Either op's: hashable, and its `plain()` is the variant without the block-scaled MMA.
Plan = Any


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
    trusted: dict[Plan, Plan]

    def judge(
        self, plan: Plan, run: Callable[[Plan], torch.Tensor], expected: torch.Tensor
    ) -> None:
        """Where the block-scaled MMA fails, the plain one is tried."""
        for variant in dict.fromkeys([plan, plan.plain()]):
            self.results.append(_compare(variant, run, expected))
            if self.results[-1].passed:
                self.trusted[plan] = variant
                return


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative L2 error of a row. One figure for the batch would hide a bad row."""
    distance = (actual.double() - expected.double()).norm(dim=-1)
    relative = torch.where(distance == 0, 0, distance / expected.double().norm(dim=-1))
    return relative.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def _compare(
    plan: Plan, run: Callable[[Plan], torch.Tensor], expected: torch.Tensor
) -> CheckResult:
    try:
        actual = run(plan)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher share no exception type.
        last_line = str(error).strip().rpartition("\n")[2]
        return CheckResult(plan, torch.inf, f"{type(error).__name__}: {last_line}")
    return CheckResult(plan, worst_row_error(actual, expected))
