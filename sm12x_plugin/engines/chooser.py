"""`policy.select` in a server, whose ranks all go by the same settings and the same timings."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import triton

from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import Capability, Card, has_fp8
from sm12x_plugin.core.layers import LayerSpec, MoeSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.core.tuning import Timing
from sm12x_plugin.engines import race
from sm12x_plugin.engines.contract import Log, installed_versions
from sm12x_plugin.engines.group import SECONDS_TO_WAIT, Group
from sm12x_plugin.measure import card
from sm12x_plugin.policy import select
from sm12x_plugin.policy.select import Baseline, Choice, Use
from sm12x_plugin.runtime.device import device_of, interpreting, tuning_path

# The ranks first meet as they begin to build the model, unless one lacks the plugin.
SECONDS_FOR_THE_ROLL_CALL = 120.0


@dataclass
class Agreed:
    """What the ranks of a group have agreed on in this start."""

    group: Group
    # The first rank's, as each host has a tuning file of its own.
    timings: list[Timing]
    # Why the group runs none of our kernels.
    why_off: str | None = None
    # By `name_of`: the layers that were raced, each with the difference in results if any.
    raced: dict[str, str | None] = field(default_factory=dict)
    # By `name_of`: every rank's report of its checks.
    checked: dict[str, list[Any]] = field(default_factory=dict)


# By the process group, which is None for a rank that is alone.
_agreed: dict[Any, Agreed] = {}


@dataclass(frozen=True)
class Chooser:
    """Decides a server's layers. `index` is a GPU's, or None for the current one."""

    log: Log
    capability: Callable[[int | None], Capability]
    # None while the plugin is not enabled.
    options: Callable[[], Options | None]
    serving: Callable[[], race.Serving]
    # The engine's process group of the ranks that hold the same layers, if it has one.
    process_group: Callable[[], Any] = lambda: None

    def choose(
        self, layer: LayerSpec, baseline: Baseline | None, index: int | None = None
    ) -> Choice:
        if (options := self.options()) is None:
            return Choice.of(Use.NEVER, "the plugin is not enabled")
        agreed = self.agreed(index)
        if reason := agreed.why_off or agreed.raced.get(name_of(layer, baseline)):
            return Choice.of(Use.NEVER, reason)
        return select.select(layer, self._card(index), options, baseline, agreed.timings)

    def finding(
        self, layer: LayerSpec, baseline: Baseline | None, index: int | None
    ) -> Timing | None:
        """Return the measurement that decides the layer, if one does."""
        options = self.options()
        if (
            options
            and baseline
            and select.goes_by_speed(layer, self._card(index), options, baseline)
        ):
            return select.finding(layer, baseline, self.agreed(index).timings)
        return None

    def is_due(self, layer: LayerSpec, baseline: Baseline | None, index: int | None) -> bool:
        """Return whether this start has yet to race the two kernels."""
        if (options := self.options()) is None or baseline is None or card.why_not_the_gpu():
            return False
        agreed = self.agreed(index)
        if agreed.why_off or agreed.group.is_apart or name_of(layer, baseline) in agreed.raced:
            return False
        return select.is_due(layer, self._card(index), options, baseline, agreed.timings)

    def race(
        self, layer: LayerSpec, baseline: Baseline, index: int | None, measure: Callable[[], Timing]
    ) -> None:
        """Have the first rank `measure` while the others wait, and give all of them its result."""
        agreed, name = self.agreed(index), name_of(layer, baseline)
        group, agreed.raced[name] = agreed.group, None

        def take_part() -> race.Outcome:
            where = gpu(index)
            return race.run(layer, baseline, where, measure) if group.is_first else race.Outcome()

        # All ranks have just met for this layer, so they wait in full even in a running server.
        outcomes = group.run(f"the race for {name}", take_part, SECONDS_TO_WAIT)
        if outcomes is None:
            return
        timing, reason, differs = outcomes[0]
        if timing:
            agreed.timings.append(Timing(*timing))
        elif differs:
            agreed.raced[name] = reason
            self.log(logging.ERROR, f"the plugin declines {layer}: {reason}. Please report this.")
        elif group.is_first:
            default = self.choose(layer, baseline, index).why
            self.log(logging.WARNING, race.without_verdict(layer, baseline, reason, default))

    def race_before_loading(self, layer: MoeSpec, baseline: Baseline, index: int | None) -> None:
        """Race experts for which the winner will lay out the weights, unless that has been done."""

        def measure() -> Timing:
            return race.on_a_made_up_layer(layer, baseline, gpu(index), self.serving())

        if self.is_due(layer, baseline, index):
            self.race(layer, baseline, index, measure)
        race.results.add(self.finding(layer, baseline, index))

    def agreed(self, index: int | None = None) -> Agreed:
        """Return what this rank's group has agreed on. The first call is their roll call."""
        group = self.process_group()
        # A model that is only built, on torch's fake group, has no other ranks to ask.
        if group is not None and (group.size() == 1 or dist.get_backend(group) == "fake"):
            group = None
        if group not in _agreed:
            _agreed[group] = self._call_the_roll(Group(group, self.log), index)
        return _agreed[group]

    def _call_the_roll(self, group: Group, index: int | None) -> Agreed:
        options = self.options()
        own = {
            "capability": self.capability(index),
            "settings": options and options._replace(all_reduce=()),
            "versions": installed_versions("sm12x-plugin", "triton", "vllm", "sglang"),
        }
        stored = self._stored_timings(index) if group.is_first else []
        ranks: Any = group.gather("the roll call", (own, stored), SECONDS_FOR_THE_ROLL_CALL)
        if ranks is None:
            return Agreed(group, [], "a rank did not answer, and may lack the plugin")
        first, timings = ranks[0]
        if differing := [what for what in own if any(r[what] != first[what] for r, _ in ranks)]:
            return Agreed(group, [], f"the ranks differ in {' and '.join(differing)}")
        return Agreed(group, [Timing(*timing) for timing in timings])

    def _stored_timings(self, index: int | None) -> Sequence[Timing]:
        if not has_fp8(self.capability(index)):
            return ()
        device = device_of(gpu(index))
        if unused := tuning.why_unused(tuning_path(device)):
            self.log(logging.WARNING, unused)
        return device.tuning.timings

    def _card(self, index: int | None) -> Card:
        return Card(self.capability(index), triton.__version__)


def end_the_start() -> None:
    """Note that requests are coming, which a rank is not to keep waiting for long."""
    for agreed in _agreed.values():
        agreed.group.is_serving = True


def name_of(layer: LayerSpec, baseline: Baseline | None) -> str:
    """Return what the ranks call a kind of layer, beside the engine's kernel for it."""
    return f"{layer.key} in {layer.format.name}" + (f" on {baseline.backend}" if baseline else "")


def gpu(index: int | None) -> torch.device:
    if interpreting():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)
