"""The card's clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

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
