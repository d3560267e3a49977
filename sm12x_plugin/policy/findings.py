"""What a measurement of two kernels says, for `select`, the log and doctor alike."""

import itertools
import math
import statistics
from collections.abc import Sequence

from sm12x_plugin.core.tuning import LEAST_GAIN, Timing

HEADINGS = "layer", "tokens", "sm12x, µs", "engine, µs", "runs on"


def we_win(speedup: float) -> bool:
    """From the speed of the engine's kernel over ours."""
    return speedup * LEAST_GAIN < 1


def mean_speedup(tokens: Sequence[int], ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Graph sizes crowd together, so each counts for the ratio between its neighbours."""
    logs = [math.log(size) for size in tokens]
    gaps = [b - a for a, b in itertools.pairwise(logs)]
    weights = [a + b for a, b in itertools.pairwise([*gaps[:1], *gaps, *gaps[-1:]])] or [1]
    ratios = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    return round(math.exp(statistics.fmean(ratios, weights)), 3)


def rows(timing: Timing) -> list[tuple[str, ...]]:
    """Under HEADINGS: one for each run of batch sizes at which the same kernel is ahead."""
    found = []
    points = zip(timing.tokens, timing.plugin_microseconds, timing.engine_microseconds, strict=True)
    for is_ahead, group in itertools.groupby(points, lambda point: we_win(point[1] / point[2])):
        tokens, *times = zip(*group, strict=True)
        cells = _span(tokens, ".0f"), *(_span(each, ".1f") for each in times)
        is_ours = is_ahead if timing.shared else we_win(timing.speedup)
        found.append((timing.layer, *cells, "sm12x" if is_ours else timing.kernel))
    return found


def _span(values: Sequence[float], style: str) -> str:
    return " to ".join(format(value, style) for value in (*values[:-1][:1], values[-1]))
