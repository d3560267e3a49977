"""A model on a card, as doctor asks about it, and the forms that the answers take."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.checkpoint.model import Experts, Model
from sm12x_plugin.checkpoint.quantization import FP8_FORMATS, MX_FORMATS, Scheme
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.core.tuning import UNTUNED, Tuning
from sm12x_plugin.policy import ops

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
    options: ops.Options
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

    def by_dense_format(self) -> Iterator[tuple[str, "Deployment"]]:
        """The name of a row of doctor's, and the model as if all dense layers had that format."""
        yield "dense", self
        for scheme in self.model.other_dense:
            checkpoint = self.checkpoint._replace(model=self.model._replace(dense=scheme))
            yield f"dense, {scheme}", replace(self, checkpoint=checkpoint)

    def expert_block(self, experts: Experts) -> tuple[int, int] | None:
        """The largest scale blocks that tile a rank's share of an expert."""
        block, shard = experts.scheme.block, experts.inner // self.expert_ranks
        if block is None or not splits_block(experts.inner, self.expert_ranks, experts.scheme):
            return block
        side = math.gcd(*block, shard, self.model.hidden or 0)
        return side, side

    def moe_problem(self, experts: Experts) -> str | None:
        """Why the MoE op would not take these experts, in either engine."""
        block, scheme = self.expert_block(experts), experts.scheme
        width = experts.inner // self.expert_ranks
        sizes = self.model.hidden or 0, width, experts.number, experts.top_k
        if self.model.model_type == "gpt_oss":
            return "the plugin has no kernel for experts with biases"
        if scheme.format in MX_FORMATS:
            if problem := ops.mx_size_problem(*sizes[:2]):
                return problem
        elif scheme.format not in FP8_FORMATS or scheme.weight_only:
            return f"the plugin has no kernel for experts in {scheme}"
        if block and (problem := ops.block_problem(block)):
            return problem
        if experts.op_activation is None:
            return f"the plugin has no kernel for the {experts.activation} activation"
        return ops.problem("moe", self.capability, self.options) or ops.moe_size_problem(*sizes)

    def moe_reason(self, experts: Experts) -> str:
        kind = experts.scheme.format
        return f"the plugin takes {kind if kind in MX_FORMATS else 'FP8'} experts on this card"

    def linear_problem(self) -> str | None:
        """Why the linear op would not take the dense layers, in either engine."""
        scheme = self.model.dense
        if scheme.block is None or scheme.weight_only:
            return f"the plugin has no kernel for dense layers in {scheme}"
        return ops.block_problem(scheme.block) or ops.problem(
            "linear", self.capability, self.options
        )

    def linear_reason(self, native: str = "CUTLASS") -> str:
        reason, most = "the plugin takes block FP8 on this card", ops.MOST_TOKENS_BEFORE_HANDOVER
        if self.capability == (8, 9) or self.model.dense.block != (128, 128):
            return reason
        handover = f"eager batches and those over {most} tokens go to {native}"
        return f"{reason}; {handover}, for the shapes that it takes"


def splits_block(width: int, ranks: int, scheme: Scheme) -> bool:
    """Whether a rank's share of an MLP's inner width ends inside a scale block."""
    if scheme.block is None:
        return False
    rows, columns = scheme.block
    return bool(width % (ranks * rows) or (ranks > 1 and width % (ranks * columns)))
