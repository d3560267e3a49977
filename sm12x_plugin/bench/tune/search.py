"""Which plans to time, and which of them to keep.

The planner's plans are near the best, so the search changes them one knob at a time, and then
tries together the changes that helped. Each round covers every layer, to compile in parallel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sm12x_plugin.core.spec import Plan, Spec, format_of
from sm12x_plugin.core.tuning import LEAST_GAIN, Knobs
from sm12x_plugin.ops.base import op_for, uses_scaled_mma
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.schedules import from_knobs, knobs_of, plan_at

SIZES = (1, 4, 16, 64, 256, 1024, 4096)


class Trial(NamedTuple):
    layer: Spec
    tokens: int
    plan: Plan
    # To time the same thing again.
    repeat: int = 0


# Takes a round's title and its trials. A trial that failed took infinitely long.
Measure = Callable[[str, Sequence[Trial]], dict[Trial, float]]


@dataclass
class Contest:
    """The search for one layer's best plan, for batches of about one size."""

    layer: Spec
    tokens: int
    fewest_tokens: int
    most_tokens: int
    planned: Plan
    best: Plan
    # Of the best plan over the planner's. Infinite if only that failed, and 0 if all did.
    gain: float = 0

    def trial(self, plan: Plan, repeat: int = 0) -> Trial:
        return Trial(self.layer, self.tokens, plan, repeat)


def search(layers: Sequence[Spec], device: Device, measure: Measure) -> list[Contest]:
    """Search for each layer's best plans. `device` has no tuned ones."""
    contests = [contest for layer in layers for contest in _contests(layer, device)]
    times: dict[Trial, float] = {}

    def hold(title: str, entrants: Callable[[Contest], Sequence[Any]]) -> None:
        fields = [(c, _sound(entrants(c), c, device)) for c in contests]
        trials = [c.trial(plan) for c, plans in fields for plan in plans]
        times.update(measure(title, [trial for trial in trials if trial not in times]))
        for contest, plans in fields:
            contest.best = min([contest.best, *plans], key=lambda p: times[contest.trial(p)])

    hold("the planner's plans", lambda contest: _starts(contest, device))
    starts = {id(contest): contest.best for contest in contests}
    hold("one change each", lambda contest: list(_variations(contest.layer, contest.best)))
    hold("the changes together", lambda c: [_combined(c, starts[id(c)], times)])
    _confirm(contests, times, measure)
    return contests


def _contests(layer: Spec, device: Device) -> Iterator[Contest]:
    """Yield a contest for each size, which speaks for batches from half to twice as large."""
    schedule = op_for(layer).schedule(device)
    sizes = [size for size in SIZES if size <= layer.max_tokens]
    for size in sizes:
        below = max((most for most, _ in schedule if most < size), default=0)
        most, planned = next(step for step in schedule if step[0] >= size)
        most = most if size == sizes[-1] else min(most, 2 * size)
        yield Contest(layer, size, max(below, size // 2) + 1, most, planned, planned)


def _sound(plans: Sequence[Any], contest: Contest, device: Device) -> list[Any]:
    if format_of(contest.layer).is_nvfp4 and not uses_scaled_mma(contest.planned):
        # The FP4 MMA would round a small batch's activations to four bits.
        device = replace(device, block_scaled_mma=False)
    op = op_for(contest.layer)
    return [
        plan
        for plan in dict.fromkeys(plans)
        if plan == contest.planned or op.is_sound(plan, device, contest.most_tokens)
    ]


def _starts(contest: Contest, device: Device) -> list[Any]:
    """Return the planner's plans for this size and its neighbours, on each MMA of the card's."""
    op, size = op_for(contest.layer), contest.tokens
    return op.rivals(device, size) + [
        plan_at(op.schedule(variant), tokens)
        for variant in (device, replace(device, block_scaled_mma=False))
        for tokens in (size, max(1, size // 4), min(4 * size, op.spec.max_tokens))
    ]


def _variations(layer: Spec, plan: Plan) -> Iterator[Any]:
    """Yield the plans that differ from this one in one knob."""
    knobs = knobs_of(plan)
    for knob, value in knobs.items():
        for other in op_for(layer).other_values(knob, value or 0):
            yield from_knobs(plan, knobs | {knob: other})


def _combined(contest: Contest, start: Plan, times: dict[Trial, float]) -> Plan:
    def time(plan: Plan) -> float:
        return times.get(contest.trial(plan), math.inf)

    knobs = knobs_of(start)
    changes: Knobs = {}
    # The fastest comes last, and so has the last word on its knob.
    for plan in sorted(_variations(contest.layer, start), key=time, reverse=True):
        if time(plan) * math.sqrt(LEAST_GAIN) < time(start):
            changes.update(knobs_of(plan).items() - knobs.items())
    return from_knobs(start, knobs | changes)


def _confirm(contests: Sequence[Contest], times: dict[Trial, float], measure: Measure) -> None:
    """Time the winners again beside the planner's plans, as the least of noisy times is too low."""
    repeats, finalists = (1, 2), []
    for contest in contests:
        planned, best = (times[contest.trial(plan)] for plan in (contest.planned, contest.best))
        contest.gain = 0 if best == math.inf else 1
        if best * LEAST_GAIN < planned:
            finalists.append(contest)
        else:
            contest.best = contest.planned
    trials = [c.trial(plan, n) for c in finalists for n in repeats for plan in (c.planned, c.best)]
    times = measure("the winners again", trials)
    for contest in finalists:
        planned, best = (
            sum(times[contest.trial(plan, n)] for n in repeats)
            for plan in (contest.planned, contest.best)
        )
        if best * LEAST_GAIN < planned:
            contest.gain = planned / best
        else:
            contest.best, contest.gain = contest.planned, float(planned < math.inf)
