"""Times an engine's step, and says from its profile where the GPU's time goes."""

import collections
import re
import statistics
import time
from typing import NamedTuple

# A drafter has up to this many layers, which launch the same kernels as the model's.
_DRAFT_LAYERS = 3


class Kernel(NamedTuple):
    name: str
    stream: int
    start: float
    end: float


class Profile(NamedTuple):
    """One kind of step. All times are in microseconds."""

    clock: float
    # What a step takes if it never has to wait for the GPU.
    host: float
    # The host's time in launching CUDA graphs, as the profiler saw it.
    launching: float
    steps: int
    kernels: list[Kernel]

    def times(self) -> collections.Counter[str]:
        """Return each kernel's time a step. One that overlaps others is charged what it adds."""
        times, end = collections.Counter[str](), 0.0
        for kernel in self.kernels:
            times[kernel.name] += max(0, kernel.end - max(end, kernel.start)) / self.steps
            end = max(end, kernel.end)
        return times

    def launches(self) -> dict[str, float]:
        counts = collections.Counter(kernel.name for kernel in self.kernels)
        return {name: count / self.steps for name, count in counts.items()}

    def two_layers(self, layers: int) -> list[Kernel]:
        """Return the second and third layers' launches, from a kernel that each launches once."""
        once = (n for n, count in self.launches().items() if 0 <= count - layers <= _DRAFT_LAYERS)
        mark = max(once, key=self.times().get, default=None)
        places = [place for place, kernel in enumerate(self.kernels) if kernel.name == mark]
        step = places[-(len(places) // self.steps) :]
        return self.kernels[step[1] : step[3]] if len(step) > 3 else []


def measure(step, timed: int, profiled: int) -> Profile:
    """Run a step `timed` times for the clock, and `profiled` times each for the host and GPU."""
    import torch

    def microseconds(steps: int, waits: bool) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if waits:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / steps

    clock = microseconds(timed, waits=True)
    # vLLM's step queues one batch, and then waits only for the one before it.
    host = statistics.median(microseconds(1, waits=False) for _ in range(profiled))
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        microseconds(profiled, waits=True)
    kernels = [
        Kernel(_short(e.name), e.device_resource_id, e.time_range.start, e.time_range.end)
        for e in profile.events()
        if e.device_type.name == "CUDA"
    ]
    graphs = sum(e.time_range.elapsed_us() for e in profile.events() if "GraphLaunch" in e.name)
    kernels.sort(key=lambda kernel: kernel.start)
    return Profile(clock, host, graphs / profiled, profiled, kernels)


def _short(name: str) -> str:
    """Return the end of a kernel's name, without the arguments that C++ and CuTe put in it."""
    return re.split("<|_object_at_", name.removeprefix("void "))[0][-48:]
