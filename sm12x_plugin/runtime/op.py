"""What an op provides for the self-check, `bench` and `tune`, and what all ops do alike."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol, Self

import torch

from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.runtime.device import Device, device_of
from sm12x_plugin.runtime.launch import Launch, on_device
from sm12x_plugin.runtime.schedules import Schedule, plans_in

# A batch or a result: a tensor with a row for each token, or a named tuple of those and of None.
Rows = Any


class Plan(Protocol):
    """A kernel variant: a named tuple of numbers, whose field names tuning files store."""

    @property
    def block_scaled_mma(self) -> bool: ...

    def fallback(self) -> Self:
        """The variant to try if this one fails the self-check."""

    def is_sound(self, spec: Any, device: Device, most_tokens: int) -> bool:
        """Whether the kernels compute it rightly. It may still be too large for the card."""

    def stage_bytes(self, spec: Any) -> int:
        """The operands that it keeps in flight: a floor on its shared memory."""


class Work(NamedTuple):
    """The least that a call must do."""

    weight_bytes: float
    activation_bytes: float
    operations: float


class Op(Protocol):
    """An op for one layer. It goes by the shapes, dtypes and strides of a call."""

    # Whether `batches` heeds its routing.
    is_routed: bool
    weight_bytes: int

    @property
    def pattern(self) -> Any:
        """The weights that it was described by, which in an engine are the layer's own."""

    @property
    def spec(self) -> LayerSpec: ...

    def schedule(self, device: Device) -> Schedule[Any]: ...

    def launches(self, plan: Any, device: Device) -> list[Launch]:
        """Only to be compiled."""

    def run(self, weights: Any, batch: Any, plan: Any, out: Any = None) -> Rows: ...

    def reference(self, weights: Any, batch: Any, plan: Any = None) -> Rows:
        """The plan matters to NVFP4 alone, whose activations only the FP4 MMA needs rounded."""

    def exact_weights(self, generator: torch.Generator) -> Any:
        """With `exact_batch`, their sums are exact. They lie as far apart as the layer's do."""

    def exact_batch(self, weights: Any, plan: Any, generator: torch.Generator) -> Any:
        """One that tries the edges of the plan's tiles."""

    def copy(self, weights: Any) -> Any:
        """The scales may be shared."""

    def weights(self, generator: torch.Generator) -> Any:
        """With values like a model's."""

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[Any]: ...

    def work(self, batch: Any) -> Work: ...


def tensors_in(rows: Rows) -> list[torch.Tensor]:
    return [rows] if isinstance(rows, torch.Tensor) else [t for t in rows if t is not None]


def for_each(rows: Rows, change: Callable[[torch.Tensor], torch.Tensor]) -> Rows:
    if isinstance(rows, torch.Tensor):
        return change(rows)
    return rows._make(None if tensor is None else change(tensor) for tensor in rows)


def rows_of(rows: Rows, chosen: torch.Tensor) -> Rows:
    return for_each(rows, lambda tensor: tensor[chosen])


# `torch.library.custom_op` costs tens of microseconds a call; a plain definition does not.
_library = torch.library.Library("sm12x", "FRAGMENT")
_warm: set[Hashable] = set()


def custom_op(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: tuple[str, ...] = (),
) -> Any:
    """`fake` returns tensors like `function`'s, without computing them."""
    _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sm12x::{name}", fake, lib=_library)
    return getattr(torch.ops.sm12x, name).default


def traced_only(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """A custom op that an eager call goes around, as torch's dispatcher would double its cost."""
    op = custom_op(name, function, fake)
    return lambda *args: op(*args) if torch.compiler.is_compiling() else function(*args)


def warm_up(key: Hashable, describe: Callable[[], Op], where: torch.device) -> None:
    """Compile every plan, once for calls with this key. Launches nothing."""
    if key not in _warm:
        op, device = describe(), device_of(where)
        with on_device(where):
            for plan in plans_in(op.schedule(device)):
                for launch in op.launches(plan, device):
                    launch.compile()
        _warm.add(key)
