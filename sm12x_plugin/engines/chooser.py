"""`policy.select`, for a process of a server: with its card, its options and what was measured."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton

from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import Capability, Card, has_fp8
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.core.tuning import Timing
from sm12x_plugin.engines import race
from sm12x_plugin.engines.contract import Log
from sm12x_plugin.measure import card
from sm12x_plugin.policy import select
from sm12x_plugin.policy.select import Baseline, Choice, Use
from sm12x_plugin.runtime.device import device_of, interpreting, tuning_path


@dataclass(frozen=True)
class Chooser:
    """`index` is a GPU's, or None for the current one."""

    log: Log
    capability: Callable[[int | None], Capability]
    # None while the plugin is not enabled.
    options: Callable[[], Options | None]
    serving: Callable[[], race.Serving]

    def choose(
        self, layer: LayerSpec, baseline: Baseline | None, index: int | None = None
    ) -> Choice:
        if (options := self.options()) is None:
            return Choice.of(Use.NEVER, "the plugin is not enabled")
        return select.select(layer, self._card(index), options, baseline, self.timings(index))

    def finding(
        self, layer: LayerSpec, baseline: Baseline | None, index: int | None
    ) -> Timing | None:
        """The measurement that decides the layer."""
        options = self.options()
        if (
            options
            and baseline
            and select.goes_by_speed(layer, self._card(index), options, baseline)
        ):
            return select.finding(layer, baseline, self.timings(index))
        return None

    def is_due(self, layer: LayerSpec, baseline: Baseline | None, index: int | None) -> bool:
        if (options := self.options()) is None or baseline is None or card.why_not_the_gpu():
            return False
        return select.is_due(layer, self._card(index), options, baseline, self.timings(index))

    def race_before_loading(
        self, pairs: Sequence[race.Pair], index: int | None, own: Baseline | None = None
    ) -> None:
        """`own` is the engine's own choice, unless that is the first pair's."""

        def is_due(pair: race.Pair) -> bool:
            return self.is_due(*pair, index)

        for layer, rival, reason in race.before_loading(pairs, gpu(index), self.serving(), is_due):
            default = self.choose(layer, own or pairs[0][1], index).why
            self.log(logging.WARNING, race.without_verdict(layer, rival, reason, default))
        for pair in pairs:
            race.results.add(self.finding(*pair, index))

    def timings(self, index: int | None) -> Sequence[Timing]:
        if not has_fp8(self.capability(index)):
            return ()
        if unused := tuning.why_unused(tuning_path(device_of(gpu(index)))):
            self.log(logging.WARNING, unused)
        return race.timings_of(gpu(index))

    def _card(self, index: int | None) -> Card:
        return Card(self.capability(index), triton.__version__)


def gpu(index: int | None) -> torch.device:
    if interpreting():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)
