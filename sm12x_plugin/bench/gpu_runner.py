"""The card, as a command sees it: through a worker, so that no kernel can end the command."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.measure import card, jobs
from sm12x_plugin.measure.jobs import Point, Timed
from sm12x_plugin.measure.race import EngineKernelError, NoVerdictError
from sm12x_plugin.measure.worker import Failure, Result, Worker
from sm12x_plugin.runtime.device import describe


class NoCardError(RuntimeError):
    pass


def _find_card() -> Card | Failure:
    reason = card.why_not_the_gpu()
    return Failure(reason) if reason else card.describe()


class GpuRunner:
    def __init__(self, worker: Worker) -> None:
        found = worker.call(_find_card)
        if isinstance(found, Failure):
            raise NoCardError(f"it needs a GPU with FP8 to time kernels on: {found.reason}")
        self.worker, self.card = worker, found
        kind = found.capability, found.sm_count, found.triton or ""
        self.untuned = describe(*kind)
        self.tuning_path: Path = tuning.path_for(*kind)
        self._too_slow: dict[tuple[str, str, str], Failure] = {}

    def time_baseline(
        self,
        layer: LayerSpec,
        engine: ModuleType,
        backend: str,
        points: Sequence[Point],
        seconds: float,
    ) -> Timed | Failure:
        return self._call(jobs.time_baseline, layer, engine, backend, points, seconds)

    def race(
        self, layer: LayerSpec, engine: ModuleType, backend: str, sizes: list[int], seconds: float
    ) -> tuning.Timing | Failure:
        """Time both kernels with the race's checks for a busy card, noise and agreement."""
        found = self._call(jobs.race_baseline, layer, engine, backend, sizes, seconds)
        if isinstance(found, NoVerdictError):
            return Failure(str(found), transient=not isinstance(found, EngineKernelError))
        return found

    def _call(
        self,
        job: Callable[..., Result],
        layer: LayerSpec,
        engine: ModuleType,
        backend: str,
        sizes: Sequence[object],
        seconds: float,
    ) -> Result | Failure:
        """A backend that has run out of time, as its JIT builds may, is not waited for again."""
        if getattr(layer, "groups", 1) > 1:
            return Failure("its linear layer has no grouped form")
        if failure := self._too_slow.get(key := (engine.PACKAGE, backend, layer.op)):
            return failure
        result = self.worker.call(job, layer, engine.__name__, backend, sizes, seconds=seconds)
        if isinstance(result, Failure) and result.timed_out:
            self._too_slow[key] = result
        return result


@contextlib.contextmanager
def open_runner() -> Iterator[GpuRunner]:
    with contextlib.closing(Worker(jobs.ENVIRONMENT)) as worker:
        yield GpuRunner(worker)
