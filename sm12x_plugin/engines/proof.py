"""What a layer goes through before it serves: the self-check, the race and the choice."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.engines import race
from sm12x_plugin.engines.chooser import Chooser
from sm12x_plugin.measure import card, jobs
from sm12x_plugin.measure.layer_bench import LayerBench
from sm12x_plugin.measure.race import race as time_both
from sm12x_plugin.measure.race import why_differ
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

_TOKENS_TO_COMPARE = 4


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
    def __init__(
        self,
        op: Op,
        where: torch.device,
        chooser: Chooser,
        names: Names,
        baseline: Baseline | None,
        rival: Rival | None,
    ) -> None:
        self.op, self.spec, self.where, self.device = op, op.spec, where, device_of(where)
        self.chooser, self.log, self.names = chooser, chooser.log, names
        self.baseline, self.rival = baseline, rival
        self.schedule, self.serving = op.schedule(self.device), chooser.serving()

    def table(self, tokens: int) -> Table:
        """For a layer whose first call has this many. Raises DeclinedError."""
        largest = min(max(self.serving.largest, tokens), self.spec.most_tokens)
        self.serving = self.serving._replace(largest=largest)
        with self._sparing_memory():
            passed = self._check_and_race() if self._is_due() else self._check(self._choice())
            choice = self._choice()
            race.results.add(self.chooser.finding(self.spec, self.baseline, self.where.index))
            if not choice.takes:
                raise DeclinedError(choice.why, logging.INFO)
            self._compare_layouts(passed)
        rows = self._rows(choice)
        table = [(most, (passed.get(plan) if use else None, use)) for most, plan, use in rows]
        if variants := ", ".join(dict.fromkeys(str(plan) for _, (plan, _) in table if plan)):
            message = f"{self.spec} runs on {self.names.ours}{choice.when}; self-check passed for"
            self.log(logging.INFO, f"{message} {variants}")
        self._show_rivals_memory(table)
        return (*table, *TO_THE_ENGINE)

    def _choice(self) -> Choice:
        return self.chooser.choose(self.spec, self.baseline, self.where.index)

    def _is_due(self) -> bool:
        return bool(self.rival) and self.chooser.is_due(self.spec, self.baseline, self.where.index)

    def _rows(self, choice: Choice) -> list[tuple[int, Plan, Use]]:
        ends = {min(most, self.spec.most_tokens) for most, _ in (*self.schedule, *choice.sizes)}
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

    def _check_and_race(self) -> dict[Plan, Plan]:
        """The check is within the turn too, as ranks may share a card."""
        assert self.baseline is not None
        pooled = "the engine keeps its memory in a pool of its own, so run sm12x tune"
        turn = race.Turn(self.where, pooled if self.serving.is_pooled else None)
        with turn.held():
            if not self._is_due():
                return self._check(self._choice())
            passed = self._check(Choice.of(Use.ALWAYS, "to be timed"))
            sizes = [n for n in self.serving.sizes if plan_at(self.schedule, n) in passed]
            baseline = self.baseline

            def measure() -> tuning.Timing:
                bench, theirs = self._bench()
                times = time_both(bench, lambda n: passed[plan_at(self.schedule, n)], theirs, sizes)
                return jobs.timing_of(self.spec, baseline, baseline.name or "", *times)

            if reason := sizes and turn.run(self.spec, baseline, measure):
                self._raise_if_gpu_is_lost(reason)
                default = self._choice().why
                self.log(
                    logging.WARNING, race.without_verdict(self.spec, baseline, reason, default)
                )
        return passed

    def _bench(self, cold: bool = True) -> tuple[LayerBench, list[Callable[[Any], torch.Tensor]]]:
        rival = self.rival
        assert rival is not None
        spread = rival.input_spread if isinstance(rival, Calibrated) else 1
        bench = LayerBench(self.op, self.where, self.op.pattern, cold, spread)
        return bench, [functools.partial(rival, weights) for weights in bench.copies]

    def _raise_if_gpu_is_lost(self, reason: str) -> None:
        if faults.is_lost(self.where):
            raise RuntimeError(
                f"sm12x: the GPU failed in the race for {self.spec}: {reason}. "
                f"{settings.DISABLE}={settings.RACE} skips the race."
            )

    def _compare_layouts(self, passed: dict[Plan, Plan]) -> None:
        """The self-check cannot tell whether we read the engine's repacked scales as it does."""
        plan = next(iter(passed.values()), None)
        if plan and self.rival and not self.spec.format.has_fallback:
            bench, theirs = self._bench(cold=False)
            # A layer that is ours alone is no worse off if the engine's kernel cannot run.
            is_alone = not has_fallback(self.spec.format, self.baseline)
            kernels = bench.ours(plan), theirs
            if difference := why_differ(bench, *kernels, _TOKENS_TO_COMPARE, may_fail=is_alone):
                raise DeclinedError(difference)

    def _show_rivals_memory(self, table: list[tuple[int, tuple[Plan | None, Use]]]) -> None:
        """An engine sizes its workspaces by its largest batch, which may run on our kernels."""
        largest, starts = self.serving.largest, [0, *(most for most, _ in table)]
        rows = zip(starts, table, strict=False)
        theirs = [
            min(most, largest) for after, (most, (plan, _)) in rows if after < largest and not plan
        ]
        if theirs and self.rival and self.op.is_routed and not card.why_not_the_gpu():
            generator = torch.Generator(self.where).manual_seed(0)
            self.rival(self.op.pattern, next(self.op.batches(theirs[-1], "uniform", generator)))

    @contextlib.contextmanager
    def _sparing_memory(self) -> Iterator[None]:
        """vLLM leaves out of the KV cache what torch's peak and its cache were in the warm-up."""
        if interpreting() or self.serving.is_pooled:
            yield
            return
        peak = torch.cuda.max_memory_allocated(self.where)
        try:
            yield
        except DeclinedError as error:
            # Its traceback holds the probes.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            _forget_memory_since(peak, self.where)
            raise
        _forget_memory_since(peak, self.where)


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
