"""Builds plans into Triton's cache in processes that never touch the card."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import triton
from triton.backends.compiler import GPUTarget

from sm12x_plugin.core.capability import Capability
from sm12x_plugin.core.spec import Plan, Spec
from sm12x_plugin.core.worker import Failure, Worker
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.runtime.device import Device

# Each holds torch, in about half a gigabyte.
_MOST_WORKERS = 16
_SECONDS_A_PLAN = 60


class AbsentCard:
    """As much of a driver as Triton needs to specialize and compile a call."""

    def __init__(self, capability: Capability) -> None:
        self.arch = capability[0] * 10 + capability[1]

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0


def build(layer: Spec, plan: Plan, device: Device) -> int:
    """Compile a plan, and return the most shared memory that one of its kernels takes."""
    triton.runtime.driver.set_active(AbsentCard(device.capability))
    launches = op_for(layer).launches(plan, device)
    return max(launch.compile().metadata.shared for launch in launches)


class Compiler:
    """A pool whose other members go on when one crashes, as a compiler may on an odd tile."""

    def __init__(self, device: Device) -> None:
        count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
        environment = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
        self._device, self._threads = device, ThreadPoolExecutor(count)
        self._workers = [Worker(environment) for _ in range(count)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def build_all(self, plans: Sequence[tuple[Spec, Plan]]) -> Iterator[int | Failure]:
        return self._threads.map(self._build, plans)

    def close(self) -> None:
        # First to end the builds under way, and then for a worker that was only just starting.
        for wait in (False, True):
            self._threads.shutdown(wait, cancel_futures=True)
            for worker in self._workers:
                worker.close()

    def _build(self, which: tuple[Spec, Plan]) -> int | Failure:
        worker = self._idle.get()
        try:
            return worker.call(build, *which, self._device, seconds=_SECONDS_A_PLAN)
        finally:
            self._idle.put(worker)
