"""The registry of ops. The settings, `check`, `bench`, `tune` and doctor all go through it.

It imports neither torch nor an op's kernels until they are asked for. Another package adds an op
with an entry point in the group `sm12x_plugin.ops`, which names a `Registration`.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from importlib import metadata
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.spec import Case, Spec


class Registration(NamedTuple):
    """Where an op's two classes are, each as "module:Class"."""

    spec: str
    op: str


class SpecType(Protocol):
    """The class methods of an op's spec."""

    def from_model(self, model: Model, ranks: int) -> Iterable[tuple[Spec, str]]:
        """Yield one rank's kinds of layer, each with its role. Raises CheckpointError."""

    def examples(self, full_size: bool) -> Mapping[str, Case]:
        """Return the layers that `sm12x check` runs, by name. The interpreter needs small ones."""


_BUILT_IN = {
    "moe": Registration(f"{__name__}.moe.spec:MoeSpec", f"{__name__}.moe.op:MoeOp"),
    "linear": Registration(f"{__name__}.linear.spec:LinearSpec", f"{__name__}.linear.op:LinearOp"),
    "mhc": Registration(f"{__name__}.mhc.spec:MhcSpec", f"{__name__}.mhc.op:MhcOp"),
    "moe_block": Registration(
        f"{__name__}.moe_block.spec:MoeBlockSpec", f"{__name__}.moe_block.op:MoeBlockOp"
    ),
    "attention": Registration(
        f"{__name__}.attention.spec:AttentionSpec", f"{__name__}.attention.op:AttentionOp"
    ),
}
# Not `functools.cache`, which torch.compile would look through in a traced hook.
_found: dict[str, Registration] = {}


def registry() -> Mapping[str, Registration]:
    """Return every op by its name."""
    if not _found:
        others = {point.name: point.load() for point in metadata.entry_points(group=__name__)}
        _found.update(_BUILT_IN | others)
    return _found


def spec_type(op: str) -> SpecType:
    return resolve_name(registry()[op].spec)


def layers_of(model: Model, ranks: int, but: Container[str] = ()) -> Iterator[tuple[Spec, str]]:
    """Yield one rank's layers for every op, each with its role. The kernels may not take all."""
    for op in registry():
        if op not in but:
            yield from spec_type(op).from_model(model, ranks)
