"""The race at a layer's first start: whose turn it is, what is kept of it, and its table."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from filelock import FileLock

from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.core.tuning import Timing
from sm12x_plugin.engines.contract import Log
from sm12x_plugin.measure import jobs
from sm12x_plugin.measure.race import NoVerdictError
from sm12x_plugin.measure.worker import Failure, Worker
from sm12x_plugin.policy import findings
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.device import device_of, tuning_path
from sm12x_plugin.runtime.schedules import powers_of_2

_SECONDS_FOR_A_TURN = 900
_SECONDS_FOR_A_RIVAL = 180
_STARTED = time.time()

Pair = tuple[LayerSpec, Baseline]


class Serving(NamedTuple):
    """What the engine was started with."""

    graph_sizes: tuple[int, ...] = ()
    largest: int = 0
    # It allocates from a pool of its own, in which torch can neither free nor capture.
    is_pooled: bool = False

    @property
    def sizes(self) -> list[int]:
        sizes = {*self.graph_sizes, *powers_of_2(1, self.largest), self.largest}
        return sorted(size for size in sizes if 0 < size <= self.largest)


# By tuning file, as it was when this process last had its turn.
_timings: dict[Path, Sequence[Timing]] = {}


def timings_of(where: torch.device) -> Sequence[Timing]:
    device = device_of(where)
    return _timings.get(tuning_path(device), device.tuning.timings)


class Turn:
    """A rank's turn to measure. The first to have one measures, and the others read its result."""

    def __init__(self, where: torch.device, obstacle: str | None) -> None:
        self._where, self._obstacle = where, obstacle
        self._path = tuning_path(device_of(where))
        self._notes = self._path.with_suffix(".given-up")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        # A collective in flight may be waiting for a rank that waits for this turn.
        if self._where.type == "cuda":
            torch.cuda.synchronize(self._where)
        with contextlib.ExitStack() as stack:
            try:
                tuning.check_writable(self._path)
                stack.enter_context(FileLock(self._path.with_suffix(".race"), _SECONDS_FOR_A_TURN))
                _timings[self._path] = tuning.read(self._path).timings
            except (OSError, tuning.NewerFormatError) as error:
                self._obstacle = f"its result could not be kept ({error})"
            yield

    def run(
        self, layer: LayerSpec, baseline: Baseline, measure: Callable[[], Timing], scope: str = ""
    ) -> str | None:
        """Stores the result, or else says why there is none, for the layer or all in its scope."""
        key = f"{scope or layer.key} {layer.format.name} {baseline.backend}"
        if reason := self._obstacle or self._read_notes().get(key):
            return reason
        try:
            timing = measure()
            tuning.save_timing(self._path, layer, baseline.engine, baseline.backend, timing)
        except (NoVerdictError, OSError) as error:
            with contextlib.suppress(OSError):
                self._notes.write_text(json.dumps(self._read_notes() | {key: str(error)}))
            return str(error)
        _timings[self._path] = tuning.read(self._path).timings
        return None

    def _read_notes(self) -> dict[str, str]:
        """Of this start only, so that its other ranks neither try in turn nor choose otherwise."""
        with contextlib.suppress(OSError, ValueError):
            if self._notes.stat().st_mtime > _STARTED:
                return json.loads(self._notes.read_text())
        return {}


def before_loading(
    pairs: Sequence[Pair], where: torch.device, serving: Serving, is_due: Callable[[Pair], bool]
) -> Iterator[tuple[LayerSpec, Baseline, str]]:
    """Races made-up layers, as the kernels lay weights out differently. Gives each failure.

    That takes a process of its own: an engine's settings are global, and a rival may crash.
    """
    if not any(map(is_due, pairs)):
        return
    index, visible = where.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}
    has_remote = any(getattr(layer, "global_experts", None) for layer, _ in pairs)
    turn = Turn(where, "a made-up layer has no experts on other ranks" if has_remote else None)

    def measure(layer: LayerSpec, baseline: Baseline) -> Timing:
        # A kernel that is not known yet may turn out to share the weights.
        by_size = baseline.same_weights or baseline.name is None
        sizes = (serving if by_size else serving._replace(graph_sizes=())).sizes
        arguments = layer, baseline.engine, baseline.backend, sizes
        result = worker.call(jobs.race_baseline, *arguments, seconds=_SECONDS_FOR_A_RIVAL)
        if isinstance(result, Failure):
            raise NoVerdictError(result.reason)
        return result

    with turn.held(), contextlib.closing(Worker(jobs.ENVIRONMENT | gpu)) as worker:
        for layer, baseline in filter(is_due, pairs):
            # A rival that hangs is to cost a start one wait, and not one for each shape.
            if reason := turn.run(layer, baseline, partial(measure, layer, baseline), layer.op):
                yield layer, baseline, reason


def without_verdict(layer: LayerSpec, baseline: Baseline, reason: str, default: str) -> str:
    rival = baseline.name or f"the {baseline.backend} backend"
    return (
        f"{layer} was not raced against {rival}: {reason}. By default, {default}. The next start "
        f"tries again, unless {settings.DISABLE}={settings.RACE}."
    )


class Results:
    """The measurements that decided this start. They wait for the end of the engine's warm-up."""

    def __init__(self) -> None:
        self._seen: list[Timing] = []
        self._shown = 0
        self._log: Log | None = None

    def add(self, timing: Timing | None) -> None:
        if timing and timing not in self._seen:
            self._seen.append(timing)
            if self._log:
                self.show(self._log)

    def show(self, log: Log) -> None:
        rows = [row for timing in self._seen[self._shown :] for row in findings.rows(timing)]
        self._log, self._shown = log, len(self._seen)
        if rows and not (dist.is_initialized() and dist.get_rank()):
            rows.insert(0, findings.HEADINGS)
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            log(
                logging.INFO,
                "\n  ".join(["kernels by batch size, as measured on this card:", *lines]),
            )


results = Results()
