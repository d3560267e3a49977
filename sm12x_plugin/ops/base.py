"""What an op provides for the self-check, the race, `bench` and `tune`."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch

from sm12x_plugin import ops
from sm12x_plugin.core.spec import Plan, Spec
from sm12x_plugin.runtime.device import Device, device_of
from sm12x_plugin.runtime.launch import Launch, on_device
from sm12x_plugin.runtime.schedules import Schedule, plans_in

# Named tuples of a layer's own tensors, and of those with a row for each token.
W = TypeVar("W")
B = TypeVar("B")
# A kernel variant: a named tuple of numbers, whose field names tuning files store.
P = TypeVar("P")
# A batch or a result: a tensor with a row for each token, or a named tuple of those and of None.
Rows = Any
_ROWS_AT_ONCE = 512
_warm: set[Hashable] = set()


class Work(NamedTuple):
    """The least that a call must read, write and compute."""

    weight_bytes: float
    activation_bytes: float
    operations: float


class Op(ABC, Generic[W, B, P]):
    """An op for one layer. `TableOp` derives most of these methods from a table of tensors."""

    spec: Spec
    # The weights whose shapes, dtypes and strides it goes by. In an engine they are the layer's.
    pattern: W
    weight_bytes: int
    # Whether `batches` heeds its routing.
    is_routed = False
    # The fields of the weights or the batch that a call writes to, such as a KV cache.
    mutates: tuple[str, ...] = ()
    # Fields of a plan that change no result and no compiled code, with the values among which the
    # race chooses. The first is the planner's.
    raced_knobs: ClassVar[Mapping[str, Sequence[int]]] = {}
    # A start checks and races no larger batch than this, where that would only take more memory.
    most_tokens_to_try = sys.maxsize
    # The most `error` in the self-check. With exact sums, only the output's rounding is left.
    tolerance = 0.02
    # The most `error` against a baseline. Other ways to quantize give up to 0.15, and a misread
    # scale or layout about 1.
    agreement = 0.2

    @classmethod
    @abstractmethod
    def of(cls, spec: Any, dtype: torch.dtype = torch.bfloat16) -> Self:
        """Return the op for a layer whose tensors are laid out plainly."""

    @abstractmethod
    def schedule(self, device: Device) -> Schedule[P]:
        """Return the plan for each range of batch sizes, with any that were tuned."""

    @abstractmethod
    def launches(self, plan: P, device: Device) -> list[Launch]:
        """Return a plan's launches, to be compiled and not run."""

    @abstractmethod
    def run(self, weights: W, batch: B, plan: P, out: Rows = None) -> Rows:
        """Run the kernels on a batch that is not empty, and return its result."""

    @abstractmethod
    def reference(self, weights: W, batch: B, plan: P | None = None) -> Rows:
        """Return the result in plain torch. A plan matters only if it rounds its inputs."""

    @abstractmethod
    def weights(self, generator: torch.Generator) -> W:
        """Make up weights with values like a model's."""

    @abstractmethod
    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[B]:
        """Make up batches without end, with values like a model's."""

    @abstractmethod
    def copy(self, weights: W) -> W:
        """Copy the weights that a call reads from memory. Small tensors may be shared."""

    @abstractmethod
    def work(self, batch: B) -> Work:
        """Return the work of a call, from which bench has its floor."""

    def exact_weights(self, generator: torch.Generator) -> W:
        """Make up weights for the self-check. A GEMM's give exact sums with `exact_batch`."""
        return self.weights(generator)

    def exact_batch(self, weights: W, plan: P, generator: torch.Generator) -> B:
        """Make up a batch for the self-check, which is to reach the edges of the plan's tiles."""
        return next(self.batches(min(18, self.spec.max_tokens), "uniform", generator))

    def error(
        self, actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], by_row: bool = True
    ) -> float:
        """Return how far two outcomes are apart, in the worst row or over the whole batch."""
        if [each.numel() for each in actual] != [each.numel() for each in expected]:
            return torch.inf
        errors = []
        for got, wanted in zip(actual, expected, strict=True):
            got = got.reshape(wanted.shape)
            if not wanted.is_floating_point():  # Indices are right or wrong.
                wrong = (got != wanted).float()
                errors.append((wrong.max() if by_row else wrong.mean()).item())
            elif by_row:
                errors.append(worst_row_error(got, wanted))
            else:
                pair = (each.norm(dtype=torch.float32) for each in (got - wanted, wanted))
                errors.append(_ratio(*pair).item())
        return max(errors)

    def outcome(self, call: Callable[[], Rows], weights: W, batch: B) -> list[torch.Tensor]:
        """Make a call and return its outputs, followed by what it wrote to its inputs.

        Those inputs get their earlier values back, so that the next call starts from the same.
        """
        written = [getattr(batch if hasattr(batch, n) else weights, n) for n in self.mutates]
        before = [tensor.clone() for tensor in written]
        found = [*tensors_in(call()), *(tensor.clone() for tensor in written)]
        for tensor, values in zip(written, before, strict=True):
            tensor.copy_(values)
        return found

    def fallback(self, plan: P) -> P:
        """Return the variant to try if this one fails the self-check."""
        return plan

    @abstractmethod
    def is_sound(self, plan: P, device: Device, most_tokens: int) -> bool:
        """Return whether the kernels compute a plan rightly. It may still be too large to run."""

    def stage_bytes(self, plan: P) -> int:
        """Return a lower bound on a plan's shared memory, which spares tune a compilation."""
        return 0

    def rivals(self, device: Device, tokens: int) -> list[P]:
        """Return plans for tune to try that no change of one field would reach."""
        return []

    def other_values(self, knob: str, value: int) -> tuple[int, ...]:
        """Return the values that tune is to try for one field of a plan."""
        return value // 2, 2 * value


class GemmOp(Op[W, B, Any]):
    """An op that multiplies by quantized weights, and whose plans know their own tiles."""

    def __init__(self, spec: Spec, pattern: W, *stored: torch.Tensor) -> None:
        self.spec, self.pattern = spec, pattern
        self.weight_bytes = sum(tensor.nbytes for tensor in stored)
        if spec.format and spec.format.is_nvfp4:
            # Four-bit activations give about 0.17, and two kernels may round them differently.
            self.agreement = 0.4

    def fallback(self, plan: Any) -> Any:
        return plan.fallback()

    def is_sound(self, plan: Any, device: Device, most_tokens: int) -> bool:
        return plan.is_sound(self.spec, device, most_tokens)

    def stage_bytes(self, plan: Any) -> int:
        return plan.stage_bytes(self.spec)

    def other_values(self, knob: str, value: int) -> tuple[int, ...]:
        match knob.rpartition(".")[2]:
            case "m" | "n" | "k" | "warps" | "groups" | "sweep" | "lanes" | "parts":
                return value // 2, 2 * value
            case "stages":
                return value - 1, value + 1
            case "band":
                return (8 if value == 1 else 1,)
            case field:
                choices = {"early": (0, 2, 4), "slab_mib": (16, 32, 64)}.get(field, ())
                return tuple(other for other in choices if other != value)


@functools.cache
def op_for(spec: Spec, *dtypes: torch.dtype) -> Op:
    """Return the registered op for a layer. `dtypes` are those of its inputs and its scales."""
    return resolve_name(ops.registry()[spec.op].op).of(spec, *dtypes)


def uses_scaled_mma(plan: Plan) -> bool:
    return getattr(plan, "block_scaled_mma", False)


def warm_up(key: Hashable, describe: Callable[[], Op], where: torch.device) -> None:
    """Compile every plan, once for calls with this key. Launches nothing."""
    if key not in _warm:
        op, device = describe(), device_of(where)
        with on_device(where):
            for plan in plans_in(op.schedule(device)):
                for launch in op.launches(plan, device):
                    launch.compile()
        _warm.add(key)


def tensors_in(rows: Rows) -> list[torch.Tensor]:
    return [rows] if isinstance(rows, torch.Tensor) else [t for t in rows if t is not None]


def for_each(rows: Rows, change: Callable[[torch.Tensor], torch.Tensor]) -> Rows:
    """Return a batch or a result with each of its tensors changed."""
    if isinstance(rows, torch.Tensor):
        return change(rows)
    return rows._make(None if tensor is None else change(tensor) for tensor in rows)


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest relative L2 error of a row. One figure for all would hide a bad row."""
    pairs = zip(actual.split(_ROWS_AT_ONCE), expected.split(_ROWS_AT_ONCE), strict=True)
    errors = [
        _ratio((rows.double() - wanted.double()).norm(dim=-1), wanted.double().norm(dim=-1)).max()
        for rows, wanted in pairs
    ]
    return torch.stack(errors).max().item()


def _ratio(distance: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    """Divide, so that no distance is no error, and a NaN is an infinite one."""
    return torch.where(distance == 0, 0, distance / size).nan_to_num(torch.inf, torch.inf)
