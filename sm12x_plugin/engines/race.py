"""The race at a layer's first start: its batch sizes, how its result is kept, and its table."""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.layers import LayerSpec, MoeSpec
from sm12x_plugin.core.tuning import Timing
from sm12x_plugin.engines.contract import Log
from sm12x_plugin.measure import jobs
from sm12x_plugin.measure.race import DisagreementError, NoVerdictError
from sm12x_plugin.measure.worker import Failure, Worker, only_gpu
from sm12x_plugin.policy import findings
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.device import device_of, tuning_path
from sm12x_plugin.runtime.schedules import powers_of_2

_SECONDS_FOR_A_RIVAL = 180


class Serving(NamedTuple):
    """What the engine was started with."""

    graph_sizes: tuple[int, ...] = ()
    largest: int = 0
    # It allocates from a pool of its own, in which torch can neither free nor capture.
    is_pooled: bool = False
    # It has FlashInfer tune its kernels during the warm-up.
    autotunes: bool = False

    @property
    def sizes(self) -> list[int]:
        sizes = {*self.graph_sizes, *powers_of_2(1, self.largest), self.largest}
        return sorted(size for size in sizes if 0 < size <= self.largest)


class Outcome(NamedTuple):
    """What came of a race, in a form that JSON can carry to the other ranks."""

    # A `Timing`'s fields, or else why there is none.
    timing: list | None = None
    reason: str = ""
    # The reason is that the two kernels gave different results.
    differs: bool = False


def run(
    layer: LayerSpec, baseline: Baseline, where: torch.device, measure: Callable[[], Timing]
) -> Outcome:
    """Take a measurement, and store it in the tuning file."""
    path = tuning_path(device_of(where))
    try:
        tuning.check_writable(path)
        timing = measure()
        tuning.save_timing(path, layer, baseline.engine, baseline.backend, timing)
    except NoVerdictError as error:
        return Outcome(None, str(error), isinstance(error, DisagreementError))
    except (OSError, tuning.NewerFormatError) as error:
        return Outcome(None, f"its result could not be kept ({error})")
    return Outcome(list(timing))


def on_a_made_up_layer(
    layer: MoeSpec, baseline: Baseline, where: torch.device, serving: Serving
) -> Timing:
    """Time two kernels that lay the weights out differently. Raises NoVerdictError.

    That takes a process of its own: an engine's settings are global, and its kernel may crash.
    """
    if layer.global_experts:
        raise NoVerdictError("a made-up layer has no experts on other ranks")
    # A kernel that is not known yet may turn out to share the weights.
    by_size = baseline.same_weights or baseline.name is None
    sizes = (serving if by_size else serving._replace(graph_sizes=())).sizes
    arguments = layer, f"{__package__}.{baseline.engine}.baselines", baseline.backend, sizes
    with contextlib.closing(Worker(jobs.ENVIRONMENT | only_gpu(where.index))) as worker:
        result = worker.call(jobs.race_baseline, *arguments, seconds=_SECONDS_FOR_A_RIVAL)
    if isinstance(result, Failure):
        raise NoVerdictError(result.reason)
    if isinstance(result, NoVerdictError):
        raise result
    return result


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
