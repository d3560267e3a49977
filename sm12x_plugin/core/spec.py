"""What every op says about one of its layers, in a form that needs no torch."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from sm12x_plugin.core.formats import UNQUANTIZED, WeightFormat

# A kernel variant of any op: a named tuple of numbers.
Plan = Hashable
# The ways to make up a batch's routes. The race and tune go by the one that is like a model's.
MODEL_ROUTING = "model"
ROUTINGS = ("uniform", "skewed", MODEL_ROUTING)


class Spec(Hashable, Protocol):
    """One layer on one rank: its op, its sizes and, for a GEMM, its weight format."""

    @property
    def op(self) -> str:
        """The name under which the layer's op is registered."""

    @property
    def key(self) -> str:
        """The layer's name in tuning files. It has all that the layer's speed depends on."""

    @property
    def format(self) -> WeightFormat | None:
        """The format of the weights, or None for an op that has no quantized ones."""

    @property
    def max_tokens(self) -> int:
        """The largest batch that the kernels take."""

    def why_unsupported(self) -> str | None:
        """Return why the kernels cannot run this layer, or None."""


class Case(NamedTuple):
    """A layer for `sm12x check`, with torch's names for the types of its inputs and scales."""

    spec: Spec
    dtype: str = "bfloat16"
    scale_dtype: str | None = None


def format_of(spec: Spec) -> WeightFormat:
    """Return the layer's weight format, which for an op without one is `UNQUANTIZED`."""
    return spec.format or UNQUANTIZED
