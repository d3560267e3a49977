"""What the worker that holds the card is asked to do."""

import gc
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sm12x_plugin.bench.layer_bench import Kernel, LayerBench, bench_for
from sm12x_plugin.bench.worker import Failure, one_line
from sm12x_plugin.core import settings
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.op import Work
from sm12x_plugin.runtime.schedules import plan_at
from sm12x_plugin.verify.selfcheck import self_check

# The engines' own kernels, behind the plugin's gates.
ENVIRONMENT = {settings.PLUGIN: "1", settings.OPS: "none"}

# A row's relative error. Keeping 16-bit activations gives up to 0.09 and requantizing the weights
# up to 0.15. A misread scale or layout gives about 1.
ERROR_LIMIT = 0.2
_REST = 0.2

# A batch size and a routing.
Point = tuple[int, str]


class Timed(NamedTuple):
    kernel: str
    worst_error: float
    microseconds: list[float]


def work(layer: LayerSpec, points: Sequence[Point]) -> list[Work]:
    return [bench_for(layer).work(*point) for point in points]


def check(layer: LayerSpec, plans: list[Any]) -> Failure | None:
    """The engines' self-check, which is far tighter than ERROR_LIMIT."""
    bench = bench_for(layer)
    results = self_check(bench.op, bench.device, plans).results
    _raise_if_context_is_spoiled(bench)
    return next((Failure(str(result)) for result in results if not result.passed), None)


def time_plan(layer: LayerSpec, plan: Any, point: Point) -> float:
    bench = bench_for(layer)
    return bench.microseconds(bench.ours(plan), *point)


def time_ours(layer: LayerSpec, device: Device, points: Sequence[Point]) -> Timed | Failure:
    bench = bench_for(layer)
    plans = {size: plan_at(bench.op.schedule(device), size) for size, _ in points}
    distinct = list(dict.fromkeys(plans.values()))
    name = ", ".join(dict.fromkeys(map(str, distinct)))
    return check(layer, distinct) or _time(
        bench, name, lambda size: bench.ours(plans[size]), points
    )


def time_baseline(
    layer: LayerSpec, module: str, backend: str, points: Sequence[Point]
) -> Timed | Failure:
    """`module` is an engine's `baselines`."""
    bench = bench_for(layer)
    gc.collect()  # The last baseline's copy of the weights is in reference cycles.
    try:
        loaded = importlib.import_module(module).load(layer, bench.copies, backend)
    except Exception as error:  # The engines refuse a backend with errors of every type.
        _raise_if_context_is_spoiled(bench)
        return Failure(one_line(error))
    return _time(bench, loaded[0][0], lambda _: [run for _, run in loaded], points)


def _time(
    bench: LayerBench, name: str, kernel_for: Callable[[int], Kernel], points: Sequence[Point]
) -> Timed | Failure:
    with torch.no_grad():
        error, size = max((bench.error(kernel_for(p[0]), *p), p[0]) for p in points)
        if error > ERROR_LIMIT:
            where = f"at {size} tokens, a row"
            return Failure(f"{name} gives wrong numbers: {where} is {error:.0%} off")
        return Timed(name, error, [bench.microseconds(kernel_for(p[0]), *p, _REST) for p in points])


def _raise_if_context_is_spoiled(bench: LayerBench) -> None:
    """After a bad access every later kernel fails too, and only a new process helps."""
    torch.ones((), device=bench.device).item()
