"""Compares each kernel variant with its op's reference, on the card that is about to run it."""

import contextlib
import functools
import operator
import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from triton.runtime.cache import triton_key

from sm12x_plugin.autotune import faults
from sm12x_plugin.core.spec import Plan
from sm12x_plugin.ops.base import Op, Rows, for_each, tensors_in
from sm12x_plugin.runtime.device import device_of, interpreting
from sm12x_plugin.runtime.launch import Launch, on_device
from sm12x_plugin.runtime.schedules import plans_in

_MOST_COMPILERS = 16


class CheckResult(NamedTuple):
    """One variant's worst error, beside its op's tolerance."""

    plan: Plan
    error: float
    tolerance: float = 0
    # Why the variant did not run at all.
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def problem(self) -> str:
        return self.failure or f"error {self.error:.2g}, limit {self.tolerance}"

    def __str__(self) -> str:
        return f"{self.plan}: {self.problem}"


class CheckReport(NamedTuple):
    results: list[CheckResult]
    # For each plan that the planner can choose, the variant that passed, if one did.
    passed: dict[Plan, Plan]


def self_check(
    op: Op,
    device: torch.device,
    plans: Sequence[Plan] | None = None,
    largest: int = 0,
) -> CheckReport:
    """Compile and check these variants, or else all of the op's. Raises as `Probe.check` does.

    One that has failed on this kind of card before is not run again.
    """
    card = device_of(device)
    plans = plans_in(op.schedule(card)) if plans is None else plans
    compile_plans(op, device, plans)
    probe, report = Probe(op, device, largest), CheckReport([], {})
    for plan in plans:
        for variant in dict.fromkeys([plan, op.fallback(plan)]):
            before = faults.on_record(op.spec, variant, card)
            result = CheckResult(variant, torch.inf, 0, before) if before else probe.check(variant)
            report.results.append(result)
            if result.passed:
                report.passed[plan] = variant
                break
    return report


def compile_plans(op: Op, device: torch.device, plans: Sequence[Plan]) -> None:
    """Compile plans side by side. What fails here fails again in `Probe.check`, which says why."""

    def build(launch: Launch) -> None:
        with on_device(device), contextlib.suppress(Exception):
            launch.compile()

    if interpreting():
        return
    triton_key()  # It hashes Triton's binary, which each thread would otherwise do for itself.
    with ThreadPoolExecutor(min(_MOST_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
        # Plans share kernels, and threads do not wait for each other's builds.
        launches = (launch for plan in plans for launch in op.launches(plan, device_of(device)))
        pool.map(build, {_variant_of(launch): launch for launch in launches}.values())


def _variant_of(launch: Launch) -> Hashable:
    """Return a key that is equal for launches which differ only in their tensors' values."""
    return id(launch.kernel), *(getattr(each, "dtype", each) for each in launch.arguments.values())


class Probe:
    """A made-up layer as large as the op's. Batches reach `largest` tokens."""

    def __init__(self, op: Op, device: torch.device, largest: int = 0) -> None:
        self.op, self.device, self.card = op, device, device_of(device)
        self.largest = min(largest, op.spec.max_tokens)
        self.weights = op.exact_weights(torch.Generator(device).manual_seed(0))

    def check(self, variant: Plan) -> CheckResult:
        """Run a variant on each of its cases.

        Raises GpuFaultError, or an error of memory or of files, which is not the variant's.
        """
        op, weights, error = self.op, self.weights, 0.0
        for batch, result, expected in self._cases(variant):
            run = functools.partial(op.run, weights, batch, variant, for_each(result, _poisoned))
            if self.device.type == "cuda":  # An earlier fault is not to be blamed on this variant.
                torch.cuda.synchronize(self.device)
            try:
                actual = op.outcome(run, weights, batch)
                faults.wait(self.device)
            except torch.OutOfMemoryError:
                raise
            except Exception as problem:  # Triton's compiler and launcher share no exception type.
                reason = faults.explain(problem, op.spec, variant, self.device)
                return CheckResult(variant, torch.inf, failure=reason)
            error = max(error, op.error(actual, expected))
        return CheckResult(variant, error, op.tolerance)

    def _cases(self, variant: Plan) -> Iterator[tuple[Rows, Rows, list[torch.Tensor]]]:
        """Yield a batch that tries a tile's edges, and the variant's smallest and largest.

        Each comes with the reference's result and its whole outcome. A large batch repeats the
        first one's rows in a random order, so every row of it has a reference.
        """
        generator = torch.Generator(self.device).manual_seed(1)
        first = self.op.exact_batch(self.weights, variant, generator)
        result, outcome = self._reference(first, variant)
        yield first, result, outcome
        count = len(tensors_in(first)[0])
        for tokens in self._ends(variant):
            rows = torch.randperm(tokens, generator=generator, device=self.device) % count
            draw = operator.itemgetter(rows)
            batch = for_each(first, draw)
            # Fewer rows may have another tensor-wide scale, and a cache has no row for each token.
            if tokens < count or self.op.mutates:
                yield batch, *self._reference(batch, variant)
            else:
                yield batch, (drawn := for_each(result, draw)), tensors_in(drawn)

    def _reference(self, batch: Rows, variant: Plan) -> tuple[Rows, list[torch.Tensor]]:
        call = functools.cache(functools.partial(self.op.reference, self.weights, batch, variant))
        outcome = self.op.outcome(call, self.weights, batch)
        return call(), outcome

    def _ends(self, variant: Plan) -> list[int]:
        ends, fewest = set(), 1
        for most, plan in self.op.schedule(self.card):
            if variant in (plan, self.op.fallback(plan)) and fewest <= self.largest:
                ends |= {fewest, min(most, self.largest)}
            fewest = most + 1
        return sorted(ends)


def _poisoned(like: torch.Tensor) -> torch.Tensor:
    """Return an output with values that no kernel writes, so that one which is left out shows."""
    return torch.full_like(
        like, torch.nan if like.is_floating_point() else torch.iinfo(like.dtype).max
    )
