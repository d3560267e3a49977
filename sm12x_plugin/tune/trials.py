"""Takes a round of plans through pruning, compiling, checking and timing."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from sm12x_plugin.common.schedules import knobs_of
from sm12x_plugin.measure import jobs
from sm12x_plugin.measure.cases import case_of
from sm12x_plugin.measure.station import Station
from sm12x_plugin.measure.worker import Failure
from sm12x_plugin.policy.layers import ModelLayer
from sm12x_plugin.tune.compiler import Compiler
from sm12x_plugin.tune.journal import Journal, Result
from sm12x_plugin.tune.search import Trial

TOO_LARGE = "it needs more shared memory than the card has"
_SECONDS_A_CALL = 60

Candidate = tuple[ModelLayer, Any]


class Trials:
    def __init__(self, station: Station, compiler: Compiler, journal: Journal) -> None:
        self._station, self._compiler, self._journal = station, compiler, journal
        self._built: set[Candidate] = set()
        self._checked: set[Candidate] = set()
        # Each candidate that is out, with the reason.
        self.skipped: dict[Candidate, str] = {}

    def measure(self, title: str, trials: Sequence[Trial]) -> dict[Trial, float]:
        results = self._journal.results
        for trial in trials:
            if isinstance(reason := results.get(_key(trial)), str):
                self.skipped[trial.layer, trial.plan] = reason
        to_do = [trial for trial in trials if _key(trial) not in results]
        self._build(title, list(dict.fromkeys((trial.layer, trial.plan) for trial in to_do)))
        for trial in tqdm(to_do, f"Timing {title}", unit="trial", disable=not to_do):
            self._journal.record(_key(trial), self._time(trial))
        found = {trial: results[_key(trial)] for trial in trials}
        return {trial: math.inf if isinstance(t, str) else t for trial, t in found.items()}

    def _build(self, title: str, candidates: list[Candidate]) -> None:
        limit = self._station.card.shared_bytes
        for layer, plan in candidates:
            if plan.stage_bytes(case_of(layer).shape) > limit:
                self.skipped[layer, plan] = TOO_LARGE
        new = [c for c in candidates if c not in self._built and c not in self.skipped]
        built = zip(new, self._compiler.build_all(new), strict=True)
        for candidate, shared in tqdm(
            built, f"Compiling {title}", len(new), unit="plan", disable=not new
        ):
            self._built.add(candidate)
            if isinstance(shared, Failure):
                self.skipped[candidate] = shared.reason
            elif shared > limit:
                self.skipped[candidate] = TOO_LARGE

    def _time(self, trial: Trial) -> Result:
        call = functools.partial(self._station.worker.call, seconds=_SECONDS_A_CALL)
        layer, plan = candidate = trial.layer, trial.plan
        if candidate in self.skipped:
            return self.skipped[candidate]
        failure = None if candidate in self._checked else call(jobs.check, layer, [plan])
        result: Any = failure or call(jobs.time_plan, layer, plan, (trial.tokens, "uniform"))
        self._checked.add(candidate)
        if isinstance(result, Failure):
            return self.skipped.setdefault(candidate, result.reason)
        return float(result)


def _key(trial: Trial) -> str:
    return json.dumps([trial.layer, trial.tokens, trial.repeat, knobs_of(trial.plan)])
