"""A model on a card, as doctor asks about it, and the forms that the answers take."""

import contextlib
import enum
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
    # DeepGEMM's own, where a variable names one.
    deep_gemm_nvcc: tuple[int, int] | None = None
    # The NVIDIA driver's major version, and that of the CUDA runtime that torch brought.
    driver: int | None = None
    runtime: int | None = None
    # Read the source even of a tested release, in case it was edited.
    rereads: bool = False

    def with_plugin(self) -> "Software":
        return self._replace(nvcc=self.pip_nvcc, ninja=True) if self.pip_nvcc else self


class Pick(NamedTuple):
    layer: str
    without_plugin: str
    with_plugin: str
    why: str


class Severity(enum.StrEnum):
    # It cannot start.
    FATAL = "fatal"
    # It starts once the remedy is applied. One that is a flag is in doctor's command.
    CHANGE = "change"
    ADVICE = "advice"
    # Only without the plugin.
    REMOVED = "removed"


class Trap(NamedTuple):
    name: str
    problem: str
    remedy: str
    severity: Severity = Severity.ADVICE


class Setting(NamedTuple):
    variable: str
    value: str
    why: str


class Launch(NamedTuple):
    """A serve command, in neither engine's words."""

    ranks: int = 1
    stages: int = 1
    # The groups of ranks among which the experts are dealt.
    expert_groups: int = 1
    nodes: int = 1
    # The first node's address.
    head: str | None = None
    context: int | None = None
    fraction: float | None = None
    cache_dtype: str | None = None
    trusts_code: bool = False
    has_plugin: bool = True
    # The words that doctor passes on as they are.
    rest: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()

    @property
    def cards(self) -> int:
        return self.ranks * self.stages

    def flags(self) -> set[str]:
        """Those among `rest`, each without its value or a dotted key."""
        return {re.split("[=.]", w)[0].replace("_", "-") for w in self.rest if w.startswith("-")}


@dataclass(frozen=True)
class Deployment:
    checkpoint: Checkpoint
    launch: Launch
    card: Card
    software: Software
    options: Options
    tuning: Tuning = UNTUNED

    @property
    def model(self) -> Model:
        return self.checkpoint.model

    @property
    def ranks(self) -> int:
        return self.launch.ranks

    @property
    def capability(self) -> Capability:
        return self.card.capability

    def launched(self, **changes: Any) -> "Deployment":
        return replace(self, launch=self.launch._replace(**changes))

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
        groups = self.launch.expert_groups
        return experts_spec(self.model, experts, self.ranks // groups, groups)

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
