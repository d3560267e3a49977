"""A base class for ops whose tensors are contiguous, and so can be listed in a table."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch

from sm12x_plugin.ops.base import B, Op, P, Rows, W, Work, tensors_in
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.arguments import expect, expect_contiguous
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch
from sm12x_plugin.runtime.schedules import Schedule, plans_in, with_tuning


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class Tensors(NamedTuple):
    """All tensors of a call. The first three are by the field names of the op's named tuples."""

    weights: Mapping[str, TensorSpec]
    batch: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    scratch: Mapping[str, TensorSpec] = {}


class TableOp(Op[W, B, P]):
    """Derives an op's validation, samples and calls from `tensors`, `plans` and `build`."""

    # Named tuples. A field that `tensors` leaves out needs a default, and has to be hashable.
    Weights: ClassVar[Any]
    Batch: ClassVar[Any]
    Outputs: ClassVar[Any]

    def __init__(self, spec: Any, pattern: W | None = None) -> None:
        self.spec, self._tensors = spec, functools.cache(self.tensors)
        on_meta = _empty(self._tensors(1).weights, torch.device("meta"))
        self.pattern = self.Weights(**on_meta) if pattern is None else pattern
        self.weight_bytes = sum(tensor.nbytes for tensor in on_meta.values())

    @abstractmethod
    def tensors(self, tokens: int) -> Tensors:
        """Return the dtype and shape of every tensor, for a batch of this size."""

    @abstractmethod
    def plans(self, device: Device) -> Schedule[P]:
        """Return the planner's schedule, which ends at the spec's `max_tokens`."""

    @abstractmethod
    def build(
        self, plan: P, device: Device, weights: W, batch: B, out: Rows, *scratch: torch.Tensor
    ) -> list[Launch]:
        """Return a call's launches. It may make views of the tensors, and no new ones."""

    def sample(self, name: str, like: TensorSpec, generator: torch.Generator) -> torch.Tensor:
        """Make up the values of one input. Indices need an override."""
        return torch.randn(
            like.shape, dtype=like.dtype, generator=generator, device=generator.device
        )

    @classmethod
    def of(cls, spec: Any, dtype: torch.dtype = torch.bfloat16) -> Self:
        return cls(spec)

    def validate(self, weights: W, batch: B) -> None:
        """Raise UnsupportedError unless a call's tensors are as the table has them."""
        first = tensors_in(batch)[0]
        table = self._tensors(len(first))
        for given, listed in ((weights, table.weights), (batch, table.batch)):
            for name, (dtype, shape) in listed.items():
                expect(name, getattr(given, name), (dtype,), first.device, shape)
                expect_contiguous(name, getattr(given, name))

    def signature(self, weights: Any, batch: B) -> Hashable:
        """Return a key that is equal for calls which differ only in their values and batch size."""
        tensors = tensors_in(batch)
        tokens = tensors[0].shape[0]
        return (
            *[(t.shape, *_kind(t)) if isinstance(t, torch.Tensor) else t for t in weights],
            *[(t.shape[1:], t.shape[0] == tokens, t.device, *_kind(t)) for t in tensors],
        )

    def schedule(self, device: Device) -> Schedule[P]:
        def is_sound(plan: P, most_tokens: int) -> bool:
            return self.is_sound(plan, device, most_tokens)

        return with_tuning(self.plans(device), self.spec, device, is_sound)

    def is_sound(self, plan: P, device: Device, most_tokens: int) -> bool:
        """Accept any of the planner's plans for any batch, and no other."""
        return plan in plans_in(self.plans(device))

    def launches(self, plan: P, device: Device) -> list[Launch]:
        _, batch, outputs, scratch = (_empty(t, torch.device("meta")) for t in self._tensors(1))
        call = self.pattern, self.Batch(**batch), self.Outputs(**outputs)
        return self.build(plan, device, *call, *scratch.values())

    def run(self, weights: Any, batch: Any, plan: P, out: Rows = None) -> Rows:
        first = tensors_in(batch)[0]
        table, where = self._tensors(first.shape[0]), first.device
        out = out or self.Outputs(**_empty(table.outputs, where))
        scratch = _empty(table.scratch, where).values()
        replay.run(_build, where, type(self), self.spec, plan, *weights, *batch, *out, *scratch)
        return out

    def run_reusing(self, weights: W, batch: B, plan: P) -> Rows:
        """Run a batch that its caller has given up, so that the result may take its memory."""
        return self.run(weights, batch, plan)

    def weights(self, generator: torch.Generator) -> W:
        pattern: Any = self.pattern
        return pattern._replace(**self._samples(self._tensors(1).weights, generator))

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[B]:
        return itertools.repeat(self.Batch(**self._samples(self._tensors(tokens).batch, generator)))

    def copy(self, weights: Any) -> W:
        names = self._tensors(1).weights
        return weights._replace(**{name: getattr(weights, name).clone() for name in names})

    def work(self, batch: B) -> Work:
        """Count each of a call's tensors as moved once, and no arithmetic."""
        outputs = _empty(self._tensors(len(tensors_in(batch)[0])).outputs, torch.device("meta"))
        moved = sum(tensor.nbytes for tensor in (*tensors_in(batch), *outputs.values()))
        return Work(self.weight_bytes, moved, 0)

    def _samples(
        self, table: Mapping[str, TensorSpec], generator: torch.Generator
    ) -> dict[str, torch.Tensor]:
        return {name: self.sample(name, like, generator) for name, like in table.items()}


def _build(device: Device, kind: type[TableOp], spec: Any, plan: Any, *fields: Any) -> list[Launch]:
    """Put a call's tuples together again, which `replay` has taken field by field."""
    rest = iter(fields)
    tuples = kind.Weights, kind.Batch, kind.Outputs
    call = [each._make(itertools.islice(rest, len(each._fields))) for each in tuples]
    return kind(spec).build(plan, device, *call, *rest)


def _kind(tensor: torch.Tensor) -> tuple[torch.dtype, bool, int]:
    return tensor.dtype, tensor.is_contiguous(), tensor.data_ptr() % 16


def _empty(table: Mapping[str, TensorSpec], device: torch.device) -> dict[str, torch.Tensor]:
    # This runs in every eager call, and torch parses `size=` in two thirds of the time.
    return {
        name: torch.empty(size=shape, dtype=dtype, device=device)
        for name, (dtype, shape) in table.items()
    }
