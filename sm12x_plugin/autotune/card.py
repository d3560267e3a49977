"""The card at hand, and its clock. Triton is imported late, as it reads TRITON_INTERPRET then."""

import functools
import itertools
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sm12x_plugin.core.capability import Card, has_fp8


def why_not_the_gpu() -> str | None:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET=1"
    if not torch.cuda.is_available() or torch.version.hip:
        return "no NVIDIA GPU found"
    if not has_fp8(torch.cuda.get_device_capability()):
        return f"{torch.cuda.get_device_name()} has no FP8"
    return None


def torch_device() -> torch.device:
    return torch.device("cuda", 0)


@functools.cache
def describe(device: torch.device | None = None) -> Card:
    import triton

    found: Any = torch.cuda.get_device_properties(device or torch_device())
    return Card(
        (found.major, found.minor),
        triton.__version__,
        found.name,
        found.multi_processor_count,
        found.shared_memory_per_block_optin,
        found.L2_cache_size,
    )


Call = Callable[[], object]

_REPLAYS = 9
# Twice the largest L2, so that filling it takes longer than to launch that.
_FILLED_BYTES = 2**28


class Clock:
    """Times CUDA graphs in turns. Beside an engine, it leaves torch's caches and streams alone."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # The pool lasts only while a graph uses it.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def in_turns(self, turns: Sequence[Sequence[Call]]) -> list[list[float]]:
        """Capture each list of calls, and return a call's microseconds in every round of each."""
        for calls in turns:  # A first call may compile, which a graph cannot hold.
            calls[0]()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            self._graphs = list(map(self._capture, turns))
            # The first round loads the graphs, and lets the host get ahead of the card.
            events = []
            for graph in self._graphs * (1 + _REPLAYS):
                graph.replay()
                events.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))
        events[-1].synchronize()
        spans = [a.elapsed_time(b) for a, b in itertools.pairwise(events[len(turns) - 1 :])]
        return [
            [1000 * span / len(calls) for span in spans[index :: len(turns)]]
            for index, calls in enumerate(turns)
        ]

    def is_shared(self) -> bool:
        """Return whether another process is busy: its slices of time delay only a long graph."""
        fill = torch.empty(_FILLED_BYTES, dtype=torch.uint8, device=self._device).zero_().zero_
        short, long = self.in_turns([[fill] * 2, [fill] * 48])
        return statistics.median(long) > 1.25 * min(short)

    def _capture(self, calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # An engine's other threads, such as NCCL's watchdog, go on using CUDA.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        return graph
