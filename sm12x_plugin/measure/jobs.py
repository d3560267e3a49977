"""What the worker that holds the card is asked to do."""

import gc
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.layers import ACTIVATIONS, Activation, LayerSpec, MoeSpec
from sm12x_plugin.measure import card
from sm12x_plugin.measure.layer_bench import Kernel, LayerBench, bench_for
from sm12x_plugin.measure.race import NoVerdictError, expect_idle, race
from sm12x_plugin.measure.worker import Failure, failure_of
from sm12x_plugin.policy import findings
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.device import Device, device_of
from sm12x_plugin.runtime.op import Work
from sm12x_plugin.runtime.schedules import plan_at
from sm12x_plugin.verify.selfcheck import self_check

# The engines' own kernels, behind the plugin's gates.
ENVIRONMENT = {settings.PLUGIN: "1", settings.OPS: "none"}

# Seconds after a batch size, for each microsecond that its call took, and at most.
_REST_EACH, _MOST_REST = 0.001, 0.2

Spec = TypeVar("Spec", bound=LayerSpec)
# A batch size and a routing.
Point = tuple[int, str]


class Timed(NamedTuple):
    kernel: str
    worst_error: float
    microseconds: list[float]


def work(layer: LayerSpec, points: Sequence[Point]) -> list[Work]:
    return [bench_for(layer).work(*point) for point in points]


def check(layer: LayerSpec, plans: list[Any]) -> Failure | None:
    """The engines' self-check, which is far tighter than the bench's limit."""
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
        return failure_of(error)
    return _time(bench, loaded[0][0], lambda _: [run for _, run in loaded], points)


def race_baseline(
    layer: LayerSpec, module: str, backend: str, sizes: Sequence[int]
) -> tuning.Timing | NoVerdictError:
    """Race a made-up layer. A server checks its own layer again before that serves."""
    baselines = importlib.import_module(module)
    bench = bench_for(with_plain_activation(layer))
    passed = self_check(bench.op, bench.device).passed
    schedule = bench.op.schedule(device_of(bench.device))
    if any(plan_at(schedule, size) not in passed for size in sizes):
        return NoVerdictError("a variant of the plugin's failed its self-check")
    gc.collect()
    names, theirs = zip(*baselines.load(layer, bench.copies, backend), strict=True)
    try:
        with torch.no_grad():
            times = race(bench, lambda size: passed[plan_at(schedule, size)], theirs, sizes)
    except NoVerdictError as error:
        _raise_if_context_is_spoiled(bench)
        return error
    return timing_of(layer, baselines.describe(layer, backend, names[0]), names[0], *times)


def why_busy() -> str | None:
    try:
        expect_idle(card.Clock(card.torch_device()))
    except NoVerdictError as error:
        return str(error)
    return None


def with_plain_activation(layer: Spec) -> Spec:
    """The engines' made-up layers take a name and a limit, and the rest costs no time."""
    if isinstance(layer, MoeSpec):
        name, limit, *_ = layer.activation
        return layer._replace(activation=Activation(name if name in ACTIVATIONS else "silu", limit))
    return layer


def timing_of(
    layer: LayerSpec, baseline: Baseline, kernel: str, sizes: Sequence[int], *times: list[float]
) -> tuning.Timing:
    """`times` are ours and then theirs."""
    ours, theirs = times
    whose = layer.key, layer.format.name, baseline.engine, baseline.backend, baseline.release
    measured = findings.mean_speedup(sizes, ours, theirs), list(sizes), ours, theirs
    how = baseline.same_weights, tuning.plugin_build()
    return tuning.Timing(*whose, kernel, baseline.name, *measured, *how)


def _time(
    bench: LayerBench, name: str, kernel_for: Callable[[int], Kernel], points: Sequence[Point]
) -> Timed | Failure:
    with torch.no_grad():
        error, size = max((bench.error(kernel_for(p[0]), *p), p[0]) for p in points)
        if error > bench.error_limit:
            where = f"at {size} tokens, a row"
            return Failure(f"{name} gives wrong numbers: {where} is {error:.0%} off")
        times: list[float] = []
        for point in points:
            rest = min(_MOST_REST, _REST_EACH * times[-1]) if times else _MOST_REST
            times.append(bench.microseconds(kernel_for(point[0]), *point, rest))
        return Timed(name, error, times)


def _raise_if_context_is_spoiled(bench: LayerBench) -> None:
    """After a bad access every later kernel fails too, and only a new process helps."""
    torch.ones((), device=bench.device).item()
