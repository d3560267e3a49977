"""The card, as a command sees it: through a worker, so that no kernel can end the command."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.measure import card, jobs
from sm12x_plugin.measure.jobs import Point, Timed
from sm12x_plugin.measure.worker import Failure, Worker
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
        """A backend that has run out of time, as its JIT builds may, is not waited for again."""
        if getattr(layer, "groups", 1) > 1:
            return Failure("its linear layer has no grouped form")
        if failure := self._too_slow.get(key := (engine.PACKAGE, backend, layer.op)):
            return failure
        arguments = layer, engine.__name__, backend, points
        result = self.worker.call(jobs.time_baseline, *arguments, seconds=seconds)
        if isinstance(result, Failure) and result.timed_out:
            self._too_slow[key] = result
        return result


@contextlib.contextmanager
def open_runner() -> Iterator[GpuRunner]:
    with contextlib.closing(Worker(jobs.ENVIRONMENT)) as worker:
        yield GpuRunner(worker)
