"""What both planners share: a schedule of plans by batch size, and tuned plans laid over it."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from sm12x_plugin.core.spec import Spec
from sm12x_plugin.core.tuning import Knobs
from sm12x_plugin.runtime.device import Device

# A kernel variant: a named tuple of numbers, or of such tuples.
Plan = TypeVar("Plan")
# Each plan, after the most tokens that it serves, in rising order.
Schedule = tuple[tuple[int, Plan], ...]


def plan_at(schedule: Sequence[tuple[int, Plan]], tokens: int) -> Plan:
    for most, plan in schedule:  # Every eager call comes here, and a generator costs more.
        if tokens <= most:
            return plan
    raise ValueError(f"the schedule ends before {tokens} tokens")


def plans_in(schedule: Schedule[Plan]) -> list[Plan]:
    return list(dict.fromkeys(plan for _, plan in schedule))


def rising(steps: Iterable[tuple[int, Plan]]) -> Schedule[Plan]:
    """Return a schedule of those steps that serve more tokens than all before them."""
    schedule: list[tuple[int, Plan]] = []
    for most, plan in steps:
        if most > (schedule[-1][0] if schedule else 0):
            schedule.append((most, plan))
    return tuple(schedule)


def with_tuning(
    planned: Schedule[Plan], spec: Spec, device: Device, is_sound: Callable[[Plan, int], bool]
) -> Schedule[Plan]:
    """Lay a layer's tuned plans over the planner's. `is_sound` takes a plan and its most tokens."""
    schedule, limit, tuning = list(planned), planned[-1][0], device.tuning
    for step in tuning.plans.get(spec.key, ()):
        fewest, most = step.fewest_tokens, step.most_tokens
        try:
            plan = from_knobs(planned[0][1], step.plan)
            if most > limit or not is_sound(plan, most):
                raise ValueError("the kernels cannot run one of them")
        except (TypeError, ValueError) as error:
            message = f"sm12x: ignoring the plans for {spec.key} in {tuning.path}: {error}"
            warnings.warn(message, stacklevel=2)
            return planned
        below = {bound: other for bound, other in schedule if bound < fewest}
        if fewest > 1:
            below[fewest - 1] = plan_at(schedule, fewest - 1)
        schedule = [*below.items(), (most, plan), *(each for each in schedule if each[0] > most)]
    return tuple(schedule)


def knobs_of(plan: Any, prefix: str = "") -> Knobs:
    knobs: Knobs = {}
    for name, value in plan._asdict().items():
        nested = isinstance(value, tuple)
        knobs |= knobs_of(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return knobs


def from_knobs(like: Plan, knobs: Knobs) -> Plan:
    """Return a plan of the same type. A field that is left out, like a new one, is at default."""
    if unknown := knobs.keys() - knobs_of(like).keys():
        raise ValueError(f"{min(unknown)!r} is not part of a plan")
    return _assemble(like, knobs, "")


def _assemble(like: Any, knobs: Knobs, prefix: str) -> Any:
    fields = {}
    for name, example in like._asdict().items():
        if isinstance(example, tuple):
            fields[name] = _assemble(example, knobs, f"{prefix}{name}.")
        elif (knob := prefix + name) in knobs:
            if isinstance(knobs[knob], bool) != isinstance(example, bool):
                raise TypeError(f"{knob} is {knobs[knob]}")
            fields[name] = knobs[knob]
    return type(like)(**fields)


def powers_of_2(least: int, most: int) -> set[int]:
    return {2**exponent for exponent in range(most.bit_length()) if 2**exponent >= least}
