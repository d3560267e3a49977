"""Compares each kernel variant with its op's reference, on the card that is about to run it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from sm12x_plugin.runtime.device import device_of, interpreting
from sm12x_plugin.runtime.launch import Launch, on_device
from sm12x_plugin.runtime.op import Op, Plan, Rows, for_each, rows_of, tensors_in
from sm12x_plugin.runtime.schedules import plans_in
from sm12x_plugin.verify import faults

# On exact inputs only the output's own rounding differs: 2 ** -8 a value in bfloat16.
TOLERANCE = 0.02
_ROWS_AT_ONCE = 512
_MOST_COMPILERS = 8


class CheckResult(NamedTuple):
    plan: Plan
    error: float
    # Why the variant did not run at all.
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE

    @property
    def problem(self) -> str:
        return self.failure or f"error {self.error:.2g}, limit {TOLERANCE}"

    def __str__(self) -> str:
        return f"{self.plan}: {self.problem}"


class CheckReport(NamedTuple):
    results: list[CheckResult]
    # For each plan that the planner can choose, the variant that passed, if one did.
    passed: dict[Plan, Plan]


def self_check(
    op: Op, device: torch.device, plans: Sequence[Plan] | None = None, largest: int = 0
) -> CheckReport:
    """Compile and check these variants, or else all of the op's. Raises as `Probe.check` does.

    One that has failed on this kind of card before is not run again.
    """
    card = device_of(device)
    plans = plans_in(op.schedule(card)) if plans is None else plans
    probe, report = Probe(op, device, largest), CheckReport([], {})
    probe.compile(plans)
    for plan in plans:
        for variant in dict.fromkeys([plan, plan.fallback()]):
            before = faults.on_record(op.spec, variant, card)
            result = CheckResult(variant, torch.inf, before) if before else probe.check(variant)
            report.results.append(result)
            if result.passed:
                report.passed[plan] = variant
                break
    return report


class Probe:
    """A made-up layer as large as the op's. Batches reach `largest` tokens."""

    def __init__(self, op: Op, device: torch.device, largest: int = 0) -> None:
        self.op, self.device, self.card = op, device, device_of(device)
        self.largest = min(largest, op.spec.most_tokens)
        self.weights = op.exact_weights(torch.Generator(device).manual_seed(0))

    def compile(self, plans: Sequence[Plan]) -> None:
        """Side by side. What fails here fails again in `check`, which says why."""

        def build(launch: Launch) -> None:
            with on_device(self.device), contextlib.suppress(Exception):
                launch.compile()

        if not interpreting():
            with ThreadPoolExecutor(min(_MOST_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
                for plan in plans:
                    pool.map(build, self.op.launches(plan, self.card))

    def check(self, variant: Plan) -> CheckResult:
        """Raises GpuFaultError, or an error of memory or of files, which is not the variant's."""
        error = 0.0
        for batch, expected in self._cases(variant):
            out = for_each(expected, lambda tensor: torch.full_like(tensor, torch.nan))
            if self.device.type == "cuda":  # An earlier fault is not to be blamed on this variant.
                torch.cuda.synchronize(self.device)
            try:
                actual = self.op.run(self.weights, batch, variant, out)
                faults.wait(self.device)
            except torch.OutOfMemoryError:
                raise
            except Exception as problem:  # Triton's compiler and launcher share no exception type.
                reason = faults.explain(problem, self.op.spec, variant, self.device)
                return CheckResult(variant, torch.inf, reason)
            error = max(error, *map(worst_row_error, tensors_in(actual), tensors_in(expected)))
        return CheckResult(variant, error)

    def _cases(self, variant: Plan) -> Iterator[tuple[Rows, Rows]]:
        """A batch that tries a tile's edges, and then the least and most tokens that it serves.

        A large batch repeats those rows in a random order, so every row of it has a reference.
        """
        generator = torch.Generator(self.device).manual_seed(1)
        batch = self.op.exact_batch(self.weights, variant, generator)
        expected = self.op.reference(self.weights, batch, variant)
        yield batch, expected
        for tokens in self._ends(variant):
            rows = torch.randperm(tokens, generator=generator, device=self.device) % len(batch.x)
            drawn = rows_of(batch, rows)
            # Fewer rows may have another tensor-wide scale.
            if tokens < len(batch.x):
                yield drawn, self.op.reference(self.weights, drawn, variant)
            else:
                yield drawn, rows_of(expected, rows)

    def _ends(self, variant: Plan) -> list[int]:
        ends, fewest = set(), 1
        for most, plan in self.op.schedule(self.card):
            if variant in (plan, plan.fallback()) and fewest <= self.largest:
                ends |= {fewest, min(most, self.largest)}
            fewest = most + 1
        return sorted(ends)


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative L2 error of a row. One figure for the batch would hide a bad row."""
    errors = []
    for rows, wanted in zip(
        actual.split(_ROWS_AT_ONCE), expected.split(_ROWS_AT_ONCE), strict=True
    ):
        distance = (rows.double() - wanted.double()).norm(dim=-1)
        errors.append(torch.where(distance == 0, 0, distance / wanted.double().norm(dim=-1)))
    return torch.cat(errors).nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
