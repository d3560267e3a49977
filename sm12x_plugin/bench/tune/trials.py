"""Takes a round of plans through pruning, compiling, checking and timing."""

import contextlib
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from tqdm import tqdm

from sm12x_plugin.autotune import jobs
from sm12x_plugin.bench.gpu_runner import GpuRunner
from sm12x_plugin.bench.tune.compiler import Compiler
from sm12x_plugin.bench.tune.search import Trial
from sm12x_plugin.core import cache
from sm12x_plugin.core.spec import Plan, Spec
from sm12x_plugin.core.worker import Failure
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.runtime.schedules import knobs_of

# Microseconds, or why there are none.
Result = float | str
_Stored = Annotated[float, msgspec.Meta(gt=0)] | str


class Journal:
    """The results of a run's trials so far, from which the same command resumes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[str, Result] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # The last line may be cut short. What cannot be read is measured again.
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                key, result = msgspec.json.decode(line, type=tuple[str, _Stored])
                self.results[key] = result

    def record(self, key: str, result: Result) -> None:
        self.results[key] = result
        if not self.path.exists():
            cache.write(self.path, "")
        with self.path.open("a") as file:
            file.write("\n" + json.dumps([key, result]))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


TOO_LARGE = "it needs more shared memory than the card has"
_SECONDS_A_CALL = 60

Candidate = tuple[Spec, Plan]


class Trials:
    def __init__(self, runner: GpuRunner, compiler: Compiler, journal: Journal) -> None:
        self._runner, self._compiler, self._journal = runner, compiler, journal
        self._built: set[Candidate] = set()
        self._checked: set[Candidate] = set()
        # Each candidate that is out, with the reason.
        self.skipped: dict[Candidate, str] = {}
        # Those for which the machine failed, and not the plan. Their trials are not journalled.
        self._transient: set[Candidate] = set()

    @property
    def unfinished(self) -> set[Spec]:
        return {layer for layer, _ in self._transient}

    def measure(self, title: str, trials: Sequence[Trial]) -> dict[Trial, float]:
        results = self._journal.results.copy()
        for trial in trials:
            if isinstance(reason := results.get(_key(trial)), str):
                self.skipped[trial.layer, trial.plan] = reason
        to_do = [trial for trial in trials if _key(trial) not in results]
        self._build(title, list(dict.fromkeys((trial.layer, trial.plan) for trial in to_do)))
        for trial in tqdm(to_do, f"Timing {title}", unit="trial", disable=not to_do):
            results[_key(trial)] = self._time(trial)
            if (trial.layer, trial.plan) not in self._transient:
                self._journal.record(_key(trial), results[_key(trial)])
        found = {trial: results[_key(trial)] for trial in trials}
        return {trial: math.inf if isinstance(t, str) else t for trial, t in found.items()}

    def _build(self, title: str, candidates: list[Candidate]) -> None:
        limit = self._runner.card.shared_bytes
        for layer, plan in candidates:
            if op_for(layer).stage_bytes(plan) > limit:
                self.skipped[layer, plan] = TOO_LARGE
        new = [c for c in candidates if c not in self._built and c not in self.skipped]
        built = zip(new, self._compiler.build_all(new), strict=True)
        for candidate, shared in tqdm(
            built, f"Compiling {title}", len(new), unit="plan", disable=not new
        ):
            self._built.add(candidate)
            if isinstance(shared, Failure):
                self._skip(candidate, shared)
            elif shared > limit:
                self.skipped[candidate] = TOO_LARGE

    def _time(self, trial: Trial) -> Result:
        call = functools.partial(self._runner.worker.call, seconds=_SECONDS_A_CALL)
        layer, plan = candidate = trial.layer, trial.plan
        if candidate in self.skipped:
            return self.skipped[candidate]
        failure = None if candidate in self._checked else call(jobs.check, layer, [plan])
        result: Any = failure or call(jobs.time_plan, layer, plan, trial.tokens)
        self._checked.add(candidate)
        if isinstance(result, Failure):
            return self._skip(candidate, result)
        return float(result)

    def _skip(self, candidate: Candidate, failure: Failure) -> str:
        if failure.transient:
            self._transient.add(candidate)
        return self.skipped.setdefault(candidate, failure.reason)


def _key(trial: Trial) -> str:
    return json.dumps([repr(trial.layer), trial.tokens, trial.repeat, knobs_of(trial.plan)])
