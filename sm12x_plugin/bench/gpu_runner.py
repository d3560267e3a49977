"""The card, as a command sees it: through a worker, so that no kernel can end the command."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sm12x_plugin.autotune import card, jobs
from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.spec import Spec
from sm12x_plugin.core.worker import Failure, Result, Worker
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.runtime.device import describe

# FlashInfer builds for minutes the first time. Tune also tries what a server's start gave up on.
_SECONDS_A_BASELINE = 1200


class NoCardError(RuntimeError):
    pass


def _find_card() -> Card | Failure:
    reason = card.why_not_the_gpu()
    return Failure(reason) if reason else card.describe()


class GpuRunner:
    """A worker that holds the card, and what it has found out about it."""

    def __init__(self, worker: Worker) -> None:
        found = worker.call(_find_card)
        if isinstance(found, Failure):
            raise NoCardError(f"it needs a GPU with FP8 to time kernels on: {found.reason}")
        self.worker, self.card = worker, found
        kind = found.capability, found.sm_count, found.triton or ""
        self.untuned = dataclasses.replace(describe(*kind), l2_bytes=found.l2_bytes)
        self.tuning_path: Path = tuning.path_for(*kind)
        self._too_slow: dict[tuple[str, str, str], Failure] = {}

    def on_baseline(
        self,
        job: Callable[..., Result],
        layer: Spec,
        engine: Engine,
        backend: str,
        sizes: Sequence[object],
    ) -> Result | Failure:
        """Run a job on one of an engine's backends, unless that has run out of time before."""
        if getattr(layer, "groups", 1) > 1:
            return Failure("its linear layer has no grouped form")
        if failure := self._too_slow.get(key := (engine.package, backend, layer.op)):
            return failure
        result = self.worker.call(job, layer, engine, backend, sizes, seconds=_SECONDS_A_BASELINE)
        if isinstance(result, Failure) and result.timed_out:
            self._too_slow[key] = result
        return result


@contextlib.contextmanager
def open_runner() -> Iterator[GpuRunner]:
    with contextlib.closing(Worker(jobs.ENVIRONMENT)) as worker:
        yield GpuRunner(worker)
