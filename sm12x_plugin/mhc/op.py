"""Plans and runs a validated call, and describes the op to the check and the race."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from sm12x_plugin.core.layers import MAX_MHC_TOKENS, MHC_COLUMNS, MHC_STREAMS, MhcSpec
from sm12x_plugin.mhc import kernels
from sm12x_plugin.mhc.args import (
    LOGITS,
    Constants,
    Layouts,
    MhcWeights,
    Streams,
    batch_layouts,
    weight_layouts,
)
from sm12x_plugin.mhc.reference import reference_mhc
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain
from sm12x_plugin.runtime.op import Work, for_each, tensors_in
from sm12x_plugin.runtime.schedules import Schedule, plans_in


class Plan(NamedTuple):
    """The tokens in a tile of the projection. With more than one, it runs on the 16-bit MMA."""

    tokens: int

    @property
    def block_scaled_mma(self) -> bool:
        return False

    def fallback(self) -> "Plan":
        return self

    def is_sound(self, spec: MhcSpec, device: Device, most_tokens: int) -> bool:
        return self in plans_in(_SCHEDULE)

    def stage_bytes(self, spec: MhcSpec) -> int:
        return 0

    def __str__(self) -> str:
        return f"mhc-{self.tokens}"


_SCHEDULE = (8, Plan(1)), (MAX_MHC_TOKENS, Plan(16))
# One for each of an SM's schedulers, as every warp repeats Sinkhorn's scalar steps.
_WARPS = 4


def execute(weights: MhcWeights, batch: Streams, plan: Plan, out: Any = None) -> Streams:
    out = out or for_each(batch, torch.empty_like)
    replay.run(_launches, out.x.device, plan, _partials(batch), *weights, *batch, *out)
    return out


def _partials(batch: Streams) -> torch.Tensor:
    tokens, hidden = batch.x.shape
    return batch.post.new_empty(tokens, kernels.SUMS.value, hidden // MHC_COLUMNS)


def _launches(device: Device, plan: Plan, partials: torch.Tensor, *fields: Any) -> list[Launch]:
    names = [*MhcWeights._fields, *Streams._fields, *(f"new_{name}" for name in Streams._fields)]
    given: dict[str, Any] = dict(zip(names, fields, strict=True))
    given |= {name.upper(): value for name, value in given["constants"]._asdict().items()}
    (tokens, hidden), parts = given["x"].shape, partials.shape[-1]
    given |= dict(partials=partials, tokens=tokens, H=hidden, PARTS=parts)
    given |= dict(BLOCK_T=plan.tokens, BLOCK_H=MHC_COLUMNS)

    def launch(kernel: Any, programs: int) -> Launch:
        arguments = {name: given[name] for name in kernel.arg_names if name != "PDL"}
        return Launch(kernel, programs, arguments | {"num_warps": _WARPS})

    project = launch(kernels.mhc_project_kernel, parts * ceil_div(tokens, plan.tokens))
    mix = launch(kernels.mhc_mix_kernel, 3 * tokens)
    return chain([project, mix], device, may_start_early=True)


def signature(weights: MhcWeights, batch: Streams) -> Hashable:
    """Equal for calls that are as valid, and run the same kernels, whatever their batch size."""
    tensors, tokens = tensors_in(batch), len(batch.x)
    return (
        weights.constants,
        *[(t.dtype, t.shape, t.is_contiguous(), t.data_ptr() % 16) for t in weights[:-1]],
        *[(t.dtype, t.shape[1:], t.is_contiguous(), t.data_ptr() % 16) for t in tensors],
        *[(t.device, len(t) == tokens) for t in tensors],
    )


class MhcOp:
    """A `runtime.op.Op`. No sum of its is exact, but float32 leaves little to round."""

    is_routed = False

    def __init__(self, pattern: MhcWeights, spec: MhcSpec) -> None:
        self.pattern, self.spec, self.weight_bytes = pattern, spec, pattern.projection.nbytes

    @classmethod
    def of(cls, spec: MhcSpec, dtype: torch.dtype = torch.bfloat16) -> "MhcOp":
        return cls(MhcWeights(**_on_meta(weight_layouts(spec)), constants=Constants()), spec)

    def schedule(self, device: Device) -> Schedule[Plan]:
        return _SCHEDULE

    def launches(self, plan: Plan, device: Device) -> list[Launch]:
        batch = Streams(**_on_meta(batch_layouts(self.spec, 1)))
        return _launches(device, plan, _partials(batch), *self.pattern, *batch, *batch)

    def run(self, weights: MhcWeights, batch: Streams, plan: Plan, out: Any = None) -> Streams:
        return execute(weights, batch, plan, out)

    def reference(self, weights: MhcWeights, batch: Streams, plan: Any = None) -> Streams:
        return reference_mhc(weights, batch)

    def weights(self, generator: torch.Generator) -> MhcWeights:
        drawn = _drawn(weight_layouts(self.spec), generator)
        drawn["projection"] *= (MHC_STREAMS * self.spec.hidden) ** -0.5
        drawn["scale"] += drawn["scale"].sign()  # So that an error in any logit shows.
        return MhcWeights(**drawn, constants=self.pattern.constants)

    exact_weights = weights

    def exact_batch(self, weights: MhcWeights, plan: Plan, generator: torch.Generator) -> Streams:
        return next(self.batches(plan.tokens + 2, "uniform", generator))

    def copy(self, weights: MhcWeights) -> MhcWeights:
        return weights._replace(projection=weights.projection.clone())

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[Streams]:
        batch = Streams(**_drawn(batch_layouts(self.spec, tokens), generator))
        # An engine's kernel may work in place, and is not to make the streams overflow.
        return itertools.repeat(batch._replace(comb=batch.comb.softmax(dim=1)))

    def work(self, batch: Streams) -> Work:
        moved = 2 * (batch.x.nbytes + batch.residual.nbytes)
        return Work(self.weight_bytes, moved, 2 * LOGITS * batch.residual.numel())


def _on_meta(layouts: Layouts) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(shape, dtype=dtype, device="meta")
        for name, (dtype, shape) in layouts.items()
    }


def _drawn(layouts: Layouts, generator: torch.Generator) -> dict[str, torch.Tensor]:
    return {
        name: torch.randn(shape, dtype=dtype, generator=generator, device=generator.device)
        for name, (dtype, shape) in layouts.items()
    }
