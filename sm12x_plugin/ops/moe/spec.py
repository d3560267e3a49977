"""Describes a layer of routed experts, and finds it in a model's config."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Experts, Model, share
from sm12x_plugin.core.formats import (
    FP8_BLOCK,
    MXFP4,
    Block,
    WeightFormat,
    formats_of,
    why_no_kernel,
)
from sm12x_plugin.core.spec import Case

# The MoE kernels hold a row, or one count an expert, in a single program.
MAX_WIDTH = 65536
MAX_EXPERTS = 16384
MAX_TOP_K = 256
MAX_ROUTES = 2**24
# Every program of a grouped plan reads all the ids. With more of them, a sort costs less.
MOST_GROUPED_TOKENS = 16
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
# SGLang's other clamp, on the gate once it is activated. The public call does not offer it.
SILU_THEN_CLAMP = "silu_then_clamp"
# A config's names for them. "swigluoai" has an alpha and a limit.
_CONFIG_ACTIVATIONS = {"swish": "silu", "swigluoai": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class Activation(NamedTuple):
    name: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0


class MoeSpec(NamedTuple):
    """One rank's share of a layer of experts."""

    experts: int
    top_k: int
    hidden: int
    inner: int
    format: WeightFormat = FP8_BLOCK
    # Experts on all ranks together, where expert parallelism spreads the routes over more.
    global_experts: int | None = None
    # w2's blocks, where they are not w13's.
    down_block: Block | None = None
    activation: Activation = Activation()
    has_bias: bool = False

    def __str__(self) -> str:
        return f"{self.format.title} MoE (E={self.experts}, H={self.hidden}, I={self.inner})"

    @property
    def op(self) -> str:
        return "moe"

    @property
    def key(self) -> str:
        key = f"moe E={self.experts} k={self.top_k} H={self.hidden} I={self.inner}"
        key += _named("blocks", self.format.block) + _named("down", self.down_block)
        key += f" of={self.global_experts}" if self.global_experts else ""
        return key + self.format.key_suffix

    @property
    def down_format(self) -> WeightFormat:
        return self.format._replace(block=self.down_block) if self.down_block else self.format

    @property
    def max_tokens(self) -> int:
        return MAX_ROUTES // self.top_k

    @classmethod
    def from_model(cls, model: Model, ranks: int) -> Iterator[tuple["MoeSpec", str]]:
        if (experts := model.experts) is None:
            return
        spec = experts_spec(model, experts, ranks)
        if not spec.why_unsupported():
            share(experts.inner, ranks, "the experts' width")
            if spec.top_k > spec.experts:
                raise CheckpointError(f"a token takes {spec.top_k} of its {spec.experts} experts")
            if spec.activation.name == "silu":
                limit = model.config.number("swiglu_limit")
                spec = spec._replace(activation=Activation(limit=limit))
        yield spec, "experts"

    @classmethod
    def examples(cls, full_size: bool) -> dict[str, Case]:
        spec = cls(256, 8, 7168, 256) if full_size else cls(4, 2, 256, 64)  # DeepSeek-V3 at TP 8.
        return {
            **{format.name: Case(spec._replace(format=format)) for format in formats_of("moe")},
            "block-ue8m0": Case(spec, scale_dtype="float8_e8m0fnu"),
            "mxfp4-weights": Case(spec._replace(format=MXFP4._replace(weight_only=True))),
            "fp16": Case(spec, "float16"),
            "clamp": Case(spec._replace(activation=Activation(limit=7.0))),
            "expert-map": Case(spec._replace(global_experts=2 * spec.experts)),
        }

    def why_unsupported(self) -> str | None:
        if self.has_bias:
            return "the plugin has no kernel for experts with biases"
        if reason := why_no_kernel(self.format, self.op, "experts"):
            return reason
        if self.activation.name not in (*ACTIVATIONS, SILU_THEN_CLAMP):
            return f"the plugin has no kernel for the {self.activation.name} activation"
        group = self.format.group if self.format.microscaled else None
        for what, size, most, unit in (
            ("hidden size", self.hidden, MAX_WIDTH, group),
            ("intermediate size on a rank", self.inner, MAX_WIDTH, group),
            ("expert count", self.experts, MAX_EXPERTS, None),
            ("top-k", self.top_k, MAX_TOP_K, None),
        ):
            if size > most:
                return f"the {what} of {size} is over the kernel's limit of {most}"
            if unit and size % unit:
                return f"the {what} is {size}, which splits a group of {unit} scaled weights"
        return None


def experts_spec(model: Model, experts: Experts, tp: int, ep: int = 1) -> MoeSpec:
    """Return one rank's experts, each split `tp` ways, in the largest blocks that tile a share."""
    format, hidden, inner = experts.format, model.hidden or 0, experts.inner // tp
    if format.block and splits_block(experts.inner, tp, format):
        side = math.gcd(*format.block, inner, hidden)
        format = format._replace(block=(side, side))
    return MoeSpec(
        -(-experts.number // ep),
        experts.top_k,
        hidden,
        inner,
        format,
        global_experts=experts.number if ep > 1 else None,
        activation=Activation(_CONFIG_ACTIVATIONS.get(experts.activation, experts.activation)),
        has_bias=model.model_type == "gpt_oss",
    )


def with_shared_expert(model: Model, spec: MoeSpec) -> MoeSpec | None:
    """Return the layer of an engine that serves the shared expert as one more routed one."""
    experts = model.experts
    if experts and experts.inner in model.mlp_widths and experts.format == model.dense:
        return spec._replace(experts=spec.experts + 1, top_k=spec.top_k + 1)
    return None


def splits_block(width: int, ranks: int, format: WeightFormat) -> bool:
    """Return whether a rank's share of an MLP's width ends inside a block that can be refined."""
    if format.block is None or format.microscaled:
        return False
    rows, columns = format.block
    return bool(width % (ranks * rows) or (ranks > 1 and width % (ranks * columns)))


def _named(name: str, block: Block | None) -> str:
    return f" {name}={block[0]}x{block[1]}" if block else ""
