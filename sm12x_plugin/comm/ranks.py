"""A process for each card, any of which can be killed."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sm12x_plugin.core.worker import Failure, Worker

# To import torch and start CUDA, which says nothing of the links.
_SECONDS_TO_START = 120


class Ranks:
    def __init__(self, devices: Sequence[str], variables: Mapping[str, str]) -> None:
        self.devices, self.workers = devices, [Worker(variables) for _ in devices]
        self._threads = ThreadPoolExecutor(len(devices))

    def start(self, start: Callable[[str], str]) -> list[str]:
        """Start a worker on each card. Raises OSError."""
        results = self._each(start, [(device,) for device in self.devices], _SECONDS_TO_START)
        if isinstance(results, Failure):
            raise OSError(f"a process could not start on its card: {results.reason}")
        return results

    def together(self, function: Callable[..., Any], *args: Any, seconds: float) -> Any:
        """Run `function` on all ranks with `join`'s arguments, and return the first's result."""
        with tempfile.TemporaryDirectory() as folder:
            group = len(self.devices), str(Path(folder, "meeting"))
            calls = [(device, rank, *group, *args) for rank, device in enumerate(self.devices)]
            results = self._each(function, calls, seconds)
        return results if isinstance(results, Failure) else results[0]

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self._threads.shutdown()

    def _each(self, function: Callable[..., Any], calls: list[Any], seconds: float) -> Any:
        def call(worker: Worker, args: tuple[Any, ...]) -> Any:
            return worker.call(function, *args, seconds=seconds)

        results = list(self._threads.map(call, self.workers, calls))
        failures = [result for result in results if isinstance(result, Failure)]
        # The others time out waiting for the one that has the cause.
        return min(failures, key=lambda failure: failure.timed_out) if failures else results
