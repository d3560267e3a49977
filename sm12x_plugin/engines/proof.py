"""What a layer goes through before it serves: the self-check, the race and the choice."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.engines import autotuning, race
from sm12x_plugin.engines.chooser import Chooser, name_of
from sm12x_plugin.measure import jobs
from sm12x_plugin.measure.layer_bench import LayerBench
from sm12x_plugin.measure.race import DisagreementError, NoVerdictError, compare
from sm12x_plugin.measure.race import race as time_both
from sm12x_plugin.policy.select import ANY_SIZE, Baseline, Choice, Use
from sm12x_plugin.runtime.device import device_of, interpreting, tuning_path
from sm12x_plugin.runtime.op import Op, Plan
from sm12x_plugin.runtime.schedules import Schedule, plan_at
from sm12x_plugin.verify import faults
from sm12x_plugin.verify.selfcheck import self_check

# By batch size, a variant that passed and when it runs.
Table = Schedule[tuple[Plan | None, Use]]
TO_THE_ENGINE: Table = ((ANY_SIZE, (None, Use.NEVER)),)
# The engine's kernel, as a function of an op's weights and batch.
Rival = Callable[[Any, Any], Any]
# For a layer that has no rival: why we would not read it as the engine loads it, or None.
Trial = Callable[[], str | None]
# By batch size, whether a rank has a variant that passed.
Usable = list[tuple[int, bool]]

_TOKENS_TO_COMPARE = 4
_POOLED = "the engine keeps its memory in a pool of its own, so run sm12x tune"


class DeclinedError(Exception):
    def __init__(self, why: str, level: int = logging.WARNING) -> None:
        super().__init__(why)
        self.level = level


@dataclass(frozen=True)
class Calibrated:
    """A rival that clips its inputs at a scale from the checkpoint, as NVFP4 kernels do."""

    run: Rival
    largest_input: float | None

    def __call__(self, weights: Any, batch: Any) -> torch.Tensor:
        return self.run(weights, batch)

    @property
    def input_spread(self) -> float:
        """A model's inputs have outliers of some 30 standard deviations."""
        return self.largest_input / 32 if self.largest_input else 1


class Names(NamedTuple):
    """What the log calls the plugin's kernels in an engine, and the engine's own."""

    ours: str
    theirs: str


class Proof:
    """Takes a kind of layer from its first call to a table of what runs each batch size."""

    def __init__(
        self,
        op: Op,
        where: torch.device,
        chooser: Chooser,
        names: Names,
        baseline: Baseline | None,
        rival: Rival | None,
        trial: Trial | None = None,
    ) -> None:
        self.op, self.spec, self.where, self.device = op, op.spec, where, device_of(where)
        self.chooser, self.log, self.names = chooser, chooser.log, names
        self.baseline, self.rival, self.trial = baseline, rival, trial
        self.schedule, self.serving = op.schedule(self.device), chooser.serving()
        self.name = name_of(self.spec, baseline)
        # For each plan, the variant that passed on this rank; or why none may run.
        self.passed: dict[Plan, Plan] = {}
        self.problem: tuple[str, int] | None = None

    def check(self, tokens: int) -> None:
        """Run the self-check, for a layer whose first call has this many tokens.

        It calls no kernel of the engine's and waits for no other rank, so it is safe at any time.
        """
        largest = min(max(self.serving.largest, tokens), self.spec.most_tokens)
        self.serving = self.serving._replace(largest=largest)
        choice = Choice.of(Use.ALWAYS, "to be timed") if self._is_due() else self._choice()
        with self._sparing_memory():
            try:
                self.passed = self._check(choice)
            except DeclinedError as error:
                self.problem = str(error), error.level

    def must_wait(self) -> bool:
        """Return whether `table` would disturb FlashInfer's autotuning, or time it untuned."""
        if not (self.rival and has_fallback(self.spec.format, self.baseline)):
            return False
        is_ahead = self.serving.autotunes and not autotuning.postponed.is_over
        is_untuned = is_ahead and autotuning.tunes(self.baseline)
        return autotuning.is_running() or (is_untuned and self._is_due())

    def table(self) -> Table:
        """Compare, race and choose, as one with the other ranks. Raises DeclinedError."""
        with self._sparing_memory():
            usable = self._agree()
            if self._is_due():
                self._race(usable)
        choice = self._choice()
        race.results.add(self.chooser.finding(self.spec, self.baseline, self.where.index))
        if not choice.takes:
            raise DeclinedError(choice.why, logging.INFO)
        table = [
            (most, (self.passed.get(plan) if use and _all_run(usable, most) else None, use))
            for most, plan, use in self._rows(choice, *usable)
        ]
        if variants := ", ".join(dict.fromkeys(str(plan) for _, (plan, _) in table if plan)):
            message = f"{self.spec} runs on {self.names.ours}{choice.when}; self-check passed for"
            self.log(logging.INFO, f"{message} {variants}")
        return (*table, *TO_THE_ENGINE)

    def _choice(self) -> Choice:
        return self.chooser.choose(self.spec, self.baseline, self.where.index)

    def _is_due(self) -> bool:
        return bool(self.rival) and self.chooser.is_due(self.spec, self.baseline, self.where.index)

    def _agree(self) -> list[Usable]:
        """Return each rank's usable batch sizes. Raises DeclinedError if any has a problem."""

        def report() -> tuple[tuple[str, int] | None, Usable]:
            if self.passed and (reason := self._why_engine_disagrees()):
                self.problem = reason, logging.ERROR
            sizes = [(most, plan in self.passed) for most, plan in self.schedule]
            return self.problem, [*sizes, (ANY_SIZE, False)]

        agreed = self.chooser.agreed(self.where.index)
        # They meet once for a kind of layer: another layout of its inputs may reach one rank alone.
        if self.name in agreed.checked:
            report()
        else:
            agreed.checked[self.name] = agreed.group.run(f"the check of {self.name}", report) or []
        reports = agreed.checked[self.name]
        if self.problem and not reports and not has_fallback(self.spec.format, self.baseline):
            raise RuntimeError(
                f"sm12x: {self.spec} cannot run on this rank: {self.problem[0]}. The other ranks "
                f"cannot be told, so start again with {settings.without(self.spec.op)}."
            )
        if self.problem:
            raise DeclinedError(*self.problem)
        for rank, (problem, _) in enumerate(reports):
            if problem:
                raise DeclinedError(f"on rank {rank}, {problem[0]}", problem[1])
        return [usable for _, usable in reports]

    def _rows(self, choice: Choice, *others: Usable) -> list[tuple[int, Plan, Use]]:
        steps = itertools.chain(self.schedule, choice.sizes, *others)
        ends = {min(most, self.spec.most_tokens) for most, _ in steps}
        return [(n, plan_at(self.schedule, n), plan_at(choice.sizes, n)) for n in sorted(ends)]

    def _check(self, choice: Choice) -> dict[Plan, Plan]:
        """Variants that only the engine's batch sizes would reach are neither built nor checked."""
        spec, log, device = self.spec, self.log, self.device
        if not (plans := [*dict.fromkeys(plan for _, plan, use in self._rows(choice) if use)]):
            return {}
        if spec.key in device.tuning.plans:
            log(logging.INFO, f"{spec.key} was tuned; its plans are in {device.tuning.path}")
        # The interpreter would take hours over a large batch.
        largest = 0 if interpreting() else self.serving.largest
        try:
            results, passed = self_check(self.op, self.where, plans, largest)
        except torch.OutOfMemoryError as error:
            raise DeclinedError("too little of the GPU's memory is free to check it") from error
        except faults.GpuFaultError as error:
            with contextlib.suppress(OSError, tuning.NewerFormatError):
                tuning.save_faults(tuning_path(device), [error.fault])
                error.remedy = f"That is on record, so start again. Otherwise {error.remedy}"
            log(logging.ERROR, str(error).removeprefix("sm12x: "))  # A hang may outlast the error.
            raise
        if not has_fallback(spec.format, self.baseline):
            sound = (p for p in passed.values() if p.is_sound(spec, device, spec.most_tokens))
            if (spare := next(sound, None)) is None:
                raise DeclinedError(f"SELF-CHECK FAILED on this GPU ({results[-1]})", logging.ERROR)
            passed = dict.fromkeys(plans, spare) | passed
        for result in results:
            if not result.passed:
                owner = next(plan for plan in plans if result.plan in (plan, plan.fallback()))
                log(
                    logging.ERROR,
                    f"SELF-CHECK FAILED on this GPU for {spec}. {result}. That variant will never "
                    f"run; {passed.get(owner, self.names.theirs)} takes its batches. Please "
                    "report this.",
                )
        return passed

    def _race(self, usable: list[Usable]) -> None:
        baseline, sizes = self.baseline, [n for n in self.serving.sizes if _all_run(usable, n)]
        assert baseline is not None

        def plan_for(tokens: int) -> Plan:
            return self.passed[plan_at(self.schedule, tokens)]

        def measure() -> tuning.Timing:
            if self.serving.is_pooled:
                raise NoVerdictError(_POOLED)
            try:
                bench, theirs = self._bench()
                times = time_both(bench, plan_for, theirs, sizes)
            except torch.OutOfMemoryError as error:
                raise NoVerdictError("too little of the GPU's memory is free") from error
            except NoVerdictError as error:
                self._raise_if_gpu_is_lost(str(error))
                raise
            return jobs.timing_of(self.spec, baseline, baseline.name or "", *times)

        if sizes:
            self.chooser.race(self.spec, baseline, self.where.index, measure)

    def _bench(self, cold: bool = True) -> tuple[LayerBench, list[Callable[[Any], torch.Tensor]]]:
        rival = self.rival
        assert rival is not None
        spread = rival.input_spread if isinstance(rival, Calibrated) else 1
        bench = LayerBench(self.op, self.where, self.op.pattern, cold, spread)
        return bench, [functools.partial(rival, weights) for weights in bench.copies]

    def _raise_if_gpu_is_lost(self, reason: str) -> None:
        if faults.is_lost(self.where):
            raise RuntimeError(
                f"sm12x: the GPU failed as both kernels ran {self.spec}: {reason}. "
                f"{settings.without(self.spec.op)} leaves the layer to the engine."
            )

    def _why_engine_disagrees(self) -> str | None:
        """The self-check cannot tell whether we read a layer and compute it as the engine does."""
        if self.rival is None:
            return self.trial and self.trial()
        is_alone = not has_fallback(self.spec.format, self.baseline)
        # Weights that stay as they were loaded are no worse off if the engine's kernel cannot run.
        may_fail = is_alone or not (self.baseline and self.baseline.native)
        bench, theirs = self._bench(cold=False)
        ours = bench.ours(next(iter(self.passed.values())))
        try:
            compare(bench, ours, theirs, _TOKENS_TO_COMPARE)
        except torch.OutOfMemoryError:
            return "too little of the GPU's memory is free to compare the two kernels"
        except NoVerdictError as error:
            self._raise_if_gpu_is_lost(str(error))
            return None if may_fail and not isinstance(error, DisagreementError) else str(error)
        return None

    @contextlib.contextmanager
    def _sparing_memory(self) -> Iterator[None]:
        """vLLM leaves out of the KV cache what torch's peak and its cache were in the warm-up."""
        if interpreting() or self.serving.is_pooled:
            yield
            return
        peak = torch.cuda.max_memory_allocated(self.where)
        try:
            yield
        except DeclinedError:
            _forget_memory_since(peak, self.where)
            raise
        _forget_memory_since(peak, self.where)


def _all_run(usable: list[Usable], tokens: int) -> bool:
    return all(plan_at(sizes, tokens) for sizes in usable)


def _forget_memory_since(peak: int, where: torch.device) -> None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(where)
    # Only an allocation sets the peak.
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(
            max(0, peak - torch.cuda.memory_allocated(where)), dtype=torch.uint8, device=where
        )
    torch.cuda.empty_cache()


def has_fallback(format: WeightFormat, baseline: Baseline | None) -> bool:
    return format.has_fallback or bool(baseline and baseline.same_weights)
