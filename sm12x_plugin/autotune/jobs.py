"""The jobs of a worker process that holds the card. Each runs on a made-up layer."""

import gc
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from sm12x_plugin.autotune import card, timing
from sm12x_plugin.autotune.layer_bench import Kernel, LayerBench, bench_for
from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.autotune.timing import BaselineError, NoVerdictError, time_kernels
from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.spec import Plan, Spec
from sm12x_plugin.core.text import Log
from sm12x_plugin.core.worker import Failure, failure_of
from sm12x_plugin.ops.base import Rows, Work
from sm12x_plugin.ops.moe.spec import ACTIVATIONS, Activation, MoeSpec
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.device import Device, device_of
from sm12x_plugin.runtime.schedules import plan_at

# The engines' own kernels, behind the plugin's gates.
ENVIRONMENT = {settings.PLUGIN: "1", settings.OPS: "none"}
# Seconds of rest after a batch size, for each microsecond that its call took, and at most. A card
# that has just worked hard clocks lower.
_REST_EACH, _MOST_REST = 0.001, 0.2

AnySpec = TypeVar("AnySpec", bound=Spec)
# A batch size and a routing.
Point = tuple[int, str]
# The name of an engine's kernel, and a function that runs it on a batch.
Loaded = tuple[str, Callable[[Rows], Rows]]


class LayerLoader(Protocol):
    """The part of `engines.base.Engine` that timing needs. It is sent to a worker."""

    @property
    def title(self) -> str: ...

    @property
    def log(self) -> Log: ...

    def load_layer(self, spec: Spec, copies: Sequence[Any], backend: str) -> list[Loaded]: ...

    def baseline_of(self, spec: Spec, backend: str, kernel: str) -> Baseline: ...


class Timed(NamedTuple):
    """One kernel's row in bench's report."""

    kernel: str
    worst_error: float
    microseconds: list[float]


def work(spec: Spec, points: Sequence[Point]) -> list[Work]:
    return [bench_for(spec).work(*point) for point in points]


def check(spec: Spec, plans: list[Plan]) -> Failure | None:
    """Run the servers' self-check on these plans, which is far tighter than bench's own limit."""
    bench = bench_for(spec)
    results = self_check(bench.op, bench.device, plans).results
    _raise_if_gpu_is_lost(bench)
    return next((Failure(str(result)) for result in results if not result.passed), None)


def time_plan(spec: Spec, plan: Plan, tokens: int) -> float:
    bench = bench_for(spec)
    return time_kernels(bench, [bench.ours(plan)], tokens).microseconds[0]


def time_ours(spec: Spec, device: Device, points: Sequence[Point]) -> Timed | Failure:
    """Check and time the plans that a server would run."""
    bench = bench_for(spec)
    plans = {size: plan_at(bench.op.schedule(device), size) for size, _ in points}
    distinct = list(dict.fromkeys(plans.values()))
    name = ", ".join(dict.fromkeys(map(str, distinct)))
    return check(spec, distinct) or _time(bench, name, lambda n: bench.ours(plans[n]), points)


def time_baseline(
    spec: Spec, engine: LayerLoader, backend: str, points: Sequence[Point]
) -> Timed | Failure:
    """Load the layer through one of an engine's backends, and check and time it."""
    bench = bench_for(spec)
    gc.collect()  # The last baseline's copy of the weights is in reference cycles.
    try:
        loaded = engine.load_layer(spec, bench.copies, backend)
    except Exception as error:  # The engines refuse a backend with errors of every type.
        _raise_if_gpu_is_lost(bench)
        return failure_of(error)
    return _time(bench, loaded[0][0], lambda _: [run for _, run in loaded], points)


def race_baseline(
    spec: Spec, engine: LayerLoader, backend: str, sizes: Sequence[int]
) -> tuning.Timing | Failure:
    """Race one of an engine's backends. A server checks its own layer again before that serves."""
    bench = bench_for(with_plain_activation(spec))
    gc.collect()
    (name, *_), kernel = zip(*engine.load_layer(spec, bench.copies, backend), strict=True)
    passed = self_check(bench.op, bench.device).passed
    schedule = bench.op.schedule(device_of(bench.device))
    if any(plan_at(schedule, size) not in passed for size in sizes):
        return Failure("a variant of the plugin's failed its self-check", transient=True)
    baseline = engine.baseline_of(spec, backend, name)
    try:
        with torch.no_grad():
            return timing.race(
                bench, lambda size: passed[plan_at(schedule, size)], kernel, baseline, sizes, name
            )
    except NoVerdictError as error:
        _raise_if_gpu_is_lost(bench)
        differs = isinstance(error, timing.DisagreementError)
        return Failure(str(error), transient=not isinstance(error, BaselineError), differs=differs)


def why_busy() -> str | None:
    """Return a reason if another process is busy on the card."""
    try:
        timing.expect_idle(card.Clock(card.torch_device()))
    except NoVerdictError as error:
        return str(error)
    return None


def with_plain_activation(spec: AnySpec) -> AnySpec:
    """Keep only the activation's name and limit, which are all that a made-up config can give."""
    if isinstance(spec, MoeSpec):
        name, limit, *_ = spec.activation
        return spec._replace(activation=Activation(name if name in ACTIVATIONS else "silu", limit))
    return spec


def _time(
    bench: LayerBench, name: str, kernel_for: Callable[[int], Kernel], points: Sequence[Point]
) -> Timed | Failure:
    with torch.no_grad():
        error, size = max((bench.error(kernel_for(p[0]), *p), p[0]) for p in points)
        if error > bench.op.agreement:
            where = f"at {size} tokens, a row"
            return Failure(f"{name} gives wrong numbers: {where} is {error:.0%} off")
        times: list[float] = []
        for size, routing in points:
            time.sleep(min(_MOST_REST, _REST_EACH * times[-1]) if times else _MOST_REST)
            times += time_kernels(bench, [kernel_for(size)], size, routing).microseconds
        return Timed(name, error, times)


def _raise_if_gpu_is_lost(bench: LayerBench) -> None:
    """Raise after a bad access, when every later kernel fails and only a new process helps."""
    torch.ones((), device=bench.device).item()
