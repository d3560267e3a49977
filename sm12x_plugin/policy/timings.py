"""Reads a race's result: which kernel wins each batch size, and the table that shows it."""

import itertools
import math
import statistics
from collections.abc import Sequence

from sm12x_plugin.core.tuning import LEAST_GAIN, Timing

HEADINGS = "layer", "tokens", "sm12x, µs", "engine, µs", "runs on"
# Times that are further apart than this keep their order from one race to the next.
_CLEAR_GAIN = 1.04
# By op, the microseconds that are added to the baseline's time. The engines' MoE blocks fork a
# stream for the shared expert, which cost an H200's host 20 µs a layer in launching a graph. A race
# times only the GPU. A quarter of that cost counts, as a step does not always wait for the host.
_HEAD_STARTS = {"moe_block": 5.0}


def we_win(engine_speedup: float) -> bool:
    """Return whether our kernel is faster by enough to take the baseline's place."""
    return engine_speedup * LEAST_GAIN < 1


def mean_speedup(tokens: Sequence[int], ours: Sequence[float], engine: Sequence[float]) -> float:
    """Return the baseline's mean speed-up. A size counts for the ratio between its neighbours."""
    logs = [math.log(size) for size in tokens]
    gaps = [b - a for a, b in itertools.pairwise(logs)]
    weights = [a + b for a, b in itertools.pairwise([*gaps[:1], *gaps, *gaps[-1:]])] or [1]
    ratios = [math.log(a / b) for a, b in zip(ours, engine, strict=True)]
    return round(math.exp(statistics.fmean(ratios, weights)), 3)


def winners(timing: Timing) -> list[bool]:
    """Return, for each timed batch size, whether our kernels are to run it.

    Only a clear gain moves a layer from one kernel to the other. So between two sizes at which
    the baseline is clearly faster, we get one stretch of sizes at most, and only for a clear gain.
    """
    times = zip(timing.plugin_microseconds, timing.engine_microseconds, strict=True)
    head_start = _HEAD_STARTS.get(timing.layer.partition(" ")[0], 0)
    ratios = (ours / (engine + head_start) for ours, engine in times)
    found: list[bool] = []
    for _, group in itertools.groupby(ratios, lambda ratio: ratio >= _CLEAR_GAIN):
        speedups = list(group)
        is_worth_it = min(speedups) * _CLEAR_GAIN <= 1
        wins = [n for n, speedup in enumerate(speedups) if is_worth_it and we_win(speedup)]
        found += [bool(wins) and wins[0] <= n <= wins[-1] for n in range(len(speedups))]
    return found


def rows(timing: Timing) -> list[tuple[str, ...]]:
    """Return a row under HEADINGS for each stretch of batch sizes that one kernel wins."""
    found = []
    columns = timing.tokens, timing.plugin_microseconds, timing.engine_microseconds
    points = zip(winners(timing), *columns, strict=True)
    for is_ahead, group in itertools.groupby(points, lambda point: point[0]):
        _, tokens, *times = zip(*group, strict=True)
        cells = _span(tokens, ".0f"), *(_span(each, ".1f") for each in times)
        is_ours = is_ahead if timing.shared else we_win(timing.engine_speedup)
        found.append((timing.layer, *cells, "sm12x" if is_ours else timing.kernel))
    return found


def _span(values: Sequence[float], style: str) -> str:
    return " to ".join(format(value, style) for value in (*values[:-1][:1], values[-1]))
