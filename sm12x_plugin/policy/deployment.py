"""A model on a card, as doctor asks about it, and the forms that the answers take."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.checkpoint.layers import dense_specs, experts_spec
from sm12x_plugin.checkpoint.model import Experts, Model
from sm12x_plugin.core.capability import Capability, Card
from sm12x_plugin.core.layers import LayerSpec, LinearSpec, MoeSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.core.tuning import UNTUNED, Tuning
from sm12x_plugin.policy.select import Baseline, Choice, select

OURS = "sm12x"
UNKNOWN = "not known"
UNQUANTIZED = "unquantized"
NONE = "none: it fails to load"


class Software(NamedTuple):
    # By distribution name, for those that are installed.
    versions: Mapping[str, str]
    nvcc: tuple[int, int] | None
    ninja: bool
    # The nvcc of pip's wheels, if the plugin would turn to it, or else what keeps it from that.
    pip_nvcc: tuple[int, int] | None = None
    toolkit_remedy: str | None = None

    def with_plugin(self) -> "Software":
        return self._replace(nvcc=self.pip_nvcc, ninja=True) if self.pip_nvcc else self


class Pick(NamedTuple):
    layer: str
    without_plugin: str
    with_plugin: str
    why: str


class Trap(NamedTuple):
    name: str
    problem: str
    remedy: str
    # Goes into the suggested command, where the model would not load without it.
    flags: tuple[str, ...] = ()


class Setting(NamedTuple):
    variable: str
    value: str
    why: str


@dataclass(frozen=True)
class Deployment:
    checkpoint: Checkpoint
    ranks: int
    capability: Capability
    software: Software
    options: Options
    tuning: Tuning = UNTUNED
    expert_parallel: bool = False

    @property
    def model(self) -> Model:
        return self.checkpoint.model

    @property
    def expert_ranks(self) -> int:
        """Those that share one expert."""
        return 1 if self.expert_parallel else self.ranks

    def with_plugin(self) -> "Deployment":
        return replace(self, software=self.software.with_plugin())

    def picks(self, experts: Callable[..., Pick], dense: Callable[..., Pick]) -> list[Pick]:
        """Doctor's rows. For each dense format, an engine is asked as if all layers had it."""
        rows = [experts(self, self.model.experts)] if self.model.experts else []
        rows.append(dense(self))
        for format in self.model.other_dense:
            checkpoint = self.checkpoint._replace(model=self.model._replace(dense=format))
            rows.append(
                dense(replace(self, checkpoint=checkpoint))._replace(layer=f"dense, {format}")
            )
        return rows

    def experts_spec(self, experts: Experts) -> MoeSpec:
        return experts_spec(self.model, experts, self.expert_ranks, self.ranks // self.expert_ranks)

    def dense_specs(self) -> list[LinearSpec]:
        """One of some size, for a model whose own cannot be worked out."""
        with contextlib.suppress(CheckpointError):
            if specs := dense_specs(self.model, self.ranks):
                return list(specs)
        return [LinearSpec(128, 128, self.model.dense)]

    def select(self, layers: Iterable[tuple[LayerSpec, Baseline | None]]) -> Choice:
        """The commonest choice among like layers. One that the plugin takes comes first."""
        card = Card(self.capability, self.software.versions.get("triton"))
        timings = self.tuning.timings
        choices = [select(spec, card, self.options, baseline, timings) for spec, baseline in layers]
        return max(choices, key=lambda choice: (choice.takes, choices.count(choice)))
