"""What the worker that holds the card is asked to do."""

import gc
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sm12x_plugin.common import settings
from sm12x_plugin.common.device import Device
from sm12x_plugin.measure.errors import one_line
from sm12x_plugin.measure.floor import Work
from sm12x_plugin.measure.rig import Kernel, Rig, rig_for
from sm12x_plugin.measure.worker import Failure
from sm12x_plugin.policy.layers import ModelLayer
from sm12x_plugin.policy.rivals import requantizes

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


def work(layer: ModelLayer, points: Sequence[Point]) -> list[Work]:
    return [rig_for(layer).work(*point) for point in points]


def check(layer: ModelLayer, plans: list[Any]) -> Failure | None:
    """The engines' start-up check, which is far tighter than ERROR_LIMIT."""
    rig = rig_for(layer)
    verdicts = rig.case.audit(plans, rig.device).verdicts
    _raise_if_context_is_spoiled(rig)
    return next((Failure(str(verdict)) for verdict in verdicts if not verdict.passed), None)


def time_plan(layer: ModelLayer, plan: Any, point: Point) -> float:
    rig = rig_for(layer)
    return rig.microseconds(rig.ours(plan), *point)


def time_ours(layer: ModelLayer, device: Device, points: Sequence[Point]) -> Timed | Failure:
    rig = rig_for(layer)
    plans = {size: rig.case.planner.plan_for(rig.case.shape, size, device) for size, _ in points}
    distinct = list(dict.fromkeys(plans.values()))
    name = ", ".join(dict.fromkeys(map(str, distinct)))
    return check(layer, distinct) or _time(rig, name, lambda size: rig.ours(plans[size]), points)


def time_peer(
    layer: ModelLayer, module: str, backend: str, points: Sequence[Point], lossless: bool = False
) -> Timed | Failure:
    """`module` is an engine's `peers`."""
    rig = rig_for(layer)
    gc.collect()  # The last peer's copy of the weights is in reference cycles.
    try:
        name, kernel = importlib.import_module(module).load(layer, rig.copies, backend)
    except Exception as error:  # The engines refuse a backend with errors of every type.
        _raise_if_context_is_spoiled(rig)
        return Failure(one_line(error))
    if lossless and requantizes(name, layer.scheme):
        return Failure(f"{name} may requantize the weights")
    return _time(rig, name, lambda _: kernel, points)


def _time(
    rig: Rig, name: str, kernel_for: Callable[[int], Kernel], points: Sequence[Point]
) -> Timed | Failure:
    with torch.no_grad():
        error, size = max((rig.error(kernel_for(p[0]), *p), p[0]) for p in points)
        if error > ERROR_LIMIT:
            where = f"at {size} tokens, a row"
            return Failure(f"{name} gives wrong numbers: {where} is {error:.0%} off")
        return Timed(name, error, [rig.microseconds(kernel_for(p[0]), *p, _REST) for p in points])


def _raise_if_context_is_spoiled(rig: Rig) -> None:
    """After a bad access every later kernel fails too, and only a new process helps."""
    torch.ones((), device=rig.device).item()
