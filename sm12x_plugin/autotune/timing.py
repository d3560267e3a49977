"""Times kernels in turns on the same cold weights, for the race, `bench` and `tune` alike."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from sm12x_plugin.autotune import card
from sm12x_plugin.autotune.layer_bench import Kernel, LayerBench
from sm12x_plugin.core import tuning
from sm12x_plugin.core.spec import MODEL_ROUTING, Plan, Spec, format_of
from sm12x_plugin.core.worker import one_line
from sm12x_plugin.ops.base import Op
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.policy.timings import mean_speedup
from sm12x_plugin.runtime.schedules import powers_of_2

# Between the quartiles of two times' ratio. The second holds where both give one verdict.
_MOST_SPREAD, _MOST_CLEAR_SPREAD = 0.05, 0.15
# A median over the least time. A card that clocks down under load stays within it.
_MOST_DELAY = 1.25
_TRIES = 5
# An op's raced knobs are chosen at about this batch size, and stay as planned for a smaller gain.
_TOKENS_FOR_KNOBS, _LEAST_GAIN_OF_A_KNOB = 4, 1.02
# A race needs steady times at this share of its sizes.
_LEAST_STEADY = 0.8


class NoVerdictError(Exception):
    """A race could not be finished. The message says why."""


class BaselineError(NoVerdictError):
    """The baseline cannot be used beside our kernels, however idle the card is."""


class DisagreementError(BaselineError):
    """Both kernels ran, and gave different results."""


class Times(NamedTuple):
    """A call's median microseconds on each kernel, and whether the rounds agreed."""

    microseconds: list[float]
    is_steady: bool


def time_kernels(
    bench: LayerBench, kernels: Sequence[Kernel], tokens: int, routing: str = MODEL_ROUTING
) -> Times:
    """Time kernels at one batch size, and again if their rounds vary too much."""
    turns = [bench.calls(kernel, tokens, routing) for kernel in kernels]
    for _ in range(_TRIES):
        rounds = bench.clock.in_turns(turns)
        if is_steady := all(_is_steady(rounds[0], each) for each in rounds):
            break
    return Times([round(statistics.median(each), 2) for each in rounds], is_steady)


def race_sizes(largest: int) -> list[int]:
    """Return about a dozen batch sizes to race at. Past 512 tokens, times change more slowly."""
    sizes = {*powers_of_2(1, 512), 2048, largest}
    return sorted(size for size in sizes if 0 < size <= largest)


def race(
    bench: LayerBench,
    plan_for: Callable[[int], Plan],
    kernel: Kernel,
    baseline: Baseline,
    sizes: Sequence[int],
    kernel_name: str = "",
) -> tuning.Timing:
    """Time our plans beside a baseline's kernel, on an idle card. Raises NoVerdictError."""
    steady = {}
    try:
        expect_idle(bench.clock)
        nearest = min(sizes, key=lambda size: abs(size - _TOKENS_FOR_KNOBS))
        knobs = _choose_knobs(bench, plan_for(nearest), nearest)
        # The largest first, as the others then find their memory in the allocator's cache.
        for tokens in sorted(sizes, reverse=True):
            ours = bench.ours(with_knobs(bench.op, plan_for(tokens), knobs))
            compare(bench, ours, kernel, tokens)
            if (times := time_kernels(bench, [ours, kernel], tokens)).is_steady:
                steady[tokens] = times.microseconds
            bench.forget_batches()
        expect_idle(bench.clock)
    except torch.OutOfMemoryError as error:
        raise NoVerdictError("too little of the GPU's memory is free") from error
    except RuntimeError as error:  # A kernel that cannot be captured, or that faults in a graph.
        raise NoVerdictError(one_line(error)) from error
    if len(steady) < _LEAST_STEADY * len(sizes):
        raise NoVerdictError(f"the times vary too much at {len(sizes) - len(steady)} batch sizes")
    sizes = sorted(steady)
    plugin_times, engine_times = ([steady[size][side] for size in sizes] for side in (0, 1))
    return tuning.Timing(
        **name_race(bench.op.spec, baseline),
        kernel=kernel_name or baseline.name or "",
        baseline=baseline.name,
        engine_speedup=mean_speedup(sizes, plugin_times, engine_times),
        tokens=sizes,
        plugin_microseconds=plugin_times,
        engine_microseconds=engine_times,
        shared=baseline.layout is not None,
        knobs=knobs or msgspec.UNSET,
    )


def with_knobs(op: Op, plan: Any, knobs: tuning.Knobs) -> Plan:
    """Return a plan with the values that a race chose, where the op still has such a choice."""
    known = {name: value for name, value in knobs.items() if value in op.raced_knobs.get(name, ())}
    return plan._replace(**known)


def _choose_knobs(bench: LayerBench, plan: Plan, tokens: int) -> tuning.Knobs:
    knobs: tuning.Knobs = {}
    for name, values in bench.op.raced_knobs.items():
        plans = [with_knobs(bench.op, plan, knobs | {name: value}) for value in values]
        times, is_steady = time_kernels(bench, [*map(bench.ours, plans)], tokens)
        pays = is_steady and times[0] >= _LEAST_GAIN_OF_A_KNOB * min(times)
        knobs[name] = values[times.index(min(times)) if pays else 0]
    return knobs


def name_race(spec: Spec, baseline: Baseline) -> dict[str, str]:
    """Return the fields of `tuning.Race` for a race that is run now."""
    layer = dict(layer=spec.key, format=format_of(spec).name, plugin=tuning.plugin_build())
    return layer | dict(engine=baseline.engine, backend=baseline.backend, release=baseline.release)


def compare(bench: LayerBench, ours: Kernel, baseline: Kernel, tokens: int) -> None:
    """Run both kernels on one batch. Raises BaselineError unless their results agree."""
    expected = bench.outcome(ours, tokens)
    try:
        actual = bench.outcome(baseline, tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The engines' kernels fail with errors of every type.
        failure = f"the engine's kernel failed at {tokens} tokens: {one_line(error)}"
        raise BaselineError(failure) from error
    if bench.op.error(actual, expected, by_row=False) > (limit := bench.op.agreement):
        difference = f"the two kernels' results differ by over {limit:.0%} at {tokens} tokens"
        raise DisagreementError(difference)


def expect_idle(clock: card.Clock) -> None:
    if clock.is_shared():
        raise NoVerdictError("another process is busy on the GPU")


def _is_steady(first: Sequence[float], other: Sequence[float]) -> bool:
    """Return whether a kernel's rounds agree, in themselves and with the first kernel's."""
    low, middle, high = statistics.quantiles(b / a for a, b in zip(first, other, strict=True))
    limit = _MOST_SPREAD if low < tuning.LEAST_GAIN < high else _MOST_CLEAR_SPREAD
    return high - low <= limit * middle and statistics.median(other) <= _MOST_DELAY * min(other)
