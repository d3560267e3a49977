"""The card at hand, and its clock. Triton is imported late, as it reads TRITON_INTERPRET then."""

import functools
import os
import statistics
import time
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
def describe() -> Card:
    import triton

    found: Any = torch.cuda.get_device_properties(torch_device())
    return Card(
        (found.major, found.minor),
        triton.__version__,
        found.name,
        found.multi_processor_count,
        found.shared_memory_per_block_optin,
        found.L2_cache_size,
    )


_REPLAYS = 9


def microseconds(run: Callable[[Any], object], inputs: Sequence[Any], rest: float = 0) -> float:
    """A call, as the median replay of a CUDA graph that holds one for each input.

    A card that has just worked hard clocks lower, so it may `rest` some seconds first.
    """
    torch.cuda.synchronize()
    time.sleep(rest)
    run(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each in inputs:
            run(each)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(_REPLAYS):
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop))
    return statistics.median(samples) * 1000 / len(inputs)
