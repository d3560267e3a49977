"""Keeps our work out of FlashInfer's autotuning, in which each of its kernels is a collective."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sm12x_plugin.policy.select import Baseline


def is_running() -> bool:
    """Return whether FlashInfer is tuning its kernels just now."""
    tuner = getattr(sys.modules.get("flashinfer.autotuner"), "AutoTuner", None)
    return tuner is not None and tuner.get().is_tuning_mode


def tunes(baseline: Baseline | None) -> bool:
    return baseline is not None and baseline.backend.startswith("flashinfer")


class Task(NamedTuple):
    must_wait: Callable[[], bool]
    run: Callable[[], object]


@dataclass
class Postponed:
    """Work that calls the engine's kernels, and so waits for the end of the tuning."""

    # The engine's warm-up has passed the point at which it tunes.
    is_over: bool = False
    tasks: list[Task] = field(default_factory=list)

    def run(self) -> None:
        """Do what may be done now, in the order in which it came: the same on every rank."""
        while self.tasks and not self.tasks[0].must_wait():
            self.tasks.pop(0).run()


postponed = Postponed()
