"""The hyper-connections op. The residual is four streams, which sublayers read and write mixed."""

import operator
from typing import Any, NamedTuple

import torch

from sm12x_plugin.ops.base import Work, for_each
from sm12x_plugin.ops.mhc import kernels
from sm12x_plugin.ops.mhc.spec import LOGITS, MHC_COLUMNS, MHC_STREAMS, MhcSpec
from sm12x_plugin.ops.table import TableOp, Tensors, TensorSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain
from sm12x_plugin.runtime.schedules import Schedule

# One for each of an SM's schedulers, as every warp repeats Sinkhorn's scalar steps.
_WARPS = 4
# The most tokens for the plans that are laid out for decode.
_SMALL_BATCH = 128
# Each warp multiplies 16 tokens. In a smaller tile, the warps would repeat each other's products.
_LARGE_TILE = 16 * _WARPS
# This bounds the scratch memory, and keeps the kernels' offsets within 32 bits.
_LARGEST_SLAB = 1024


class Constants(NamedTuple):
    rms_eps: float = 1e-6
    pre_eps: float = 1e-6
    sinkhorn_eps: float = 1e-6
    post_gain: float = 2.0
    iterations: int = 20
    norm_eps: float = 1e-6


class MhcWeights(NamedTuple):
    # [LOGITS, streams * H], with a scale for each of the three kinds of logit and a bias for each.
    projection: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor
    # The weight of the RMS norm before the next sublayer.
    norm: torch.Tensor
    constants: Constants = Constants()


class Streams(NamedTuple):
    """Both a batch, where x is a sublayer's output, and a result, where it is the next's input."""

    x: torch.Tensor
    # [T, streams, H]
    residual: torch.Tensor
    # What each stream gets of the sublayer's output, and of each stream: [T, from, to].
    post: torch.Tensor
    comb: torch.Tensor
    # V4.1 mixes a sublayer's input by the weights that were computed one sublayer earlier.
    pre: torch.Tensor | None = None

    @property
    def spec(self) -> MhcSpec:
        return MhcSpec(self.x.shape[1], self.pre is not None)


class Plan(NamedTuple):
    """How a batch is cut into launches and programs."""

    # In a tile of the projection. With more than one, it runs on the 16-bit MMA.
    tokens: int
    # Both kernels finish this many tokens at a time, so that the second finds their streams in L2.
    slab: int = _SMALL_BATCH

    @property
    def is_large(self) -> bool:
        return self.tokens == _LARGE_TILE

    def __str__(self) -> str:
        return f"mhc-{self.tokens}" + f"-in-slabs-of-{self.slab}" * self.is_large


class MhcOp(TableOp[MhcWeights, Streams, Plan]):
    """The op for one hidden size. None of its sums is exact, but float32 leaves little to round."""

    spec: MhcSpec
    Weights, Batch, Outputs = MhcWeights, Streams, Streams
    # A larger batch repeats the same launches.
    most_tokens_to_try = 4 * _LARGEST_SLAB

    def tensors(self, tokens: int) -> Tensors:
        hidden, streams = self.spec.hidden, (tokens, MHC_STREAMS)
        weights = dict(
            projection=TensorSpec(torch.float32, (LOGITS, MHC_STREAMS * hidden)),
            scale=TensorSpec(torch.float32, (3,)),
            bias=TensorSpec(torch.float32, (LOGITS,)),
            norm=TensorSpec(torch.bfloat16, (hidden,)),
        )
        batch = dict(
            x=TensorSpec(torch.bfloat16, (tokens, hidden)),
            residual=TensorSpec(torch.bfloat16, (*streams, hidden)),
            post=TensorSpec(torch.float32, (*streams, 1)),
            comb=TensorSpec(torch.float32, (*streams, MHC_STREAMS)),
        )
        if self.spec.delayed:
            batch["pre"] = TensorSpec(torch.float32, streams)
        sums = kernels.SUMS.value * (hidden // MHC_COLUMNS)
        partials = TensorSpec(torch.float32, (min(tokens, _LARGEST_SLAB), sums))
        return Tensors(weights, batch, batch, {"partials": partials})

    def plans(self, device: Device) -> Schedule[Plan]:
        # A slab is to fill half of L2. A token reads and writes x and its streams, in bfloat16.
        token_bytes = 4 * (MHC_STREAMS + 1) * self.spec.hidden
        tiles = round(device.l2_bytes / 2 / token_bytes / _LARGE_TILE)
        large = Plan(_LARGE_TILE, min(max(tiles, 1) * _LARGE_TILE, _LARGEST_SLAB))
        return (8, Plan(1)), (_SMALL_BATCH, Plan(16)), (self.spec.max_tokens, large)

    def is_sound(self, plan: Plan, device: Device, most_tokens: int) -> bool:
        if plan.is_large:
            return _LARGE_TILE <= plan.slab <= _LARGEST_SLAB
        # The others cannot write over their input, and would take more memory than vLLM does.
        return most_tokens <= _SMALL_BATCH and super().is_sound(plan, device, most_tokens)

    def build(
        self,
        plan: Plan,
        device: Device,
        weights: MhcWeights,
        batch: Streams,
        out: Streams,
        *scratch: torch.Tensor,
    ) -> list[Launch]:
        parts = self.spec.hidden // MHC_COLUMNS
        given: dict[str, Any] = weights._asdict()
        given |= {name.upper(): value for name, value in weights.constants._asdict().items()}
        given |= dict(partials=scratch[0], H=self.spec.hidden, PARTS=parts)
        given |= dict(BLOCK_T=plan.tokens, BLOCK_H=MHC_COLUMNS, LARGE=plan.is_large)

        def launch(kernel: Any, programs: int) -> Launch:
            arguments = {name: given[name] for name in kernel.arg_names if name != "PDL"}
            return Launch(kernel, programs, arguments | {"num_warps": _WARPS})

        launches = []
        for first in range(0, len(batch.x), plan.slab):
            slab = operator.itemgetter(slice(first, first + plan.slab))
            given |= for_each(batch, slab)._asdict()
            given |= {f"new_{name}": rows for name, rows in for_each(out, slab)._asdict().items()}
            given["tokens"] = tokens = len(given["x"])
            launches += [
                launch(kernels.mhc_project_kernel, parts * ceil_div(tokens, plan.tokens)),
                launch(kernels.mhc_mix_kernel, 3 * tokens),
            ]
        return chain(launches, device, may_start_early=True)

    def run_reusing(self, weights: MhcWeights, batch: Streams, plan: Plan) -> Streams:
        """Write a large batch's new streams over its old ones."""
        if not plan.is_large:
            return self.run(weights, batch, plan)
        out = for_each(batch, lambda old: old if old is batch.residual else torch.empty_like(old))
        return self.run(weights, batch, plan, out)

    def reference(self, weights: MhcWeights, batch: Streams, plan: Plan | None = None) -> Streams:
        return reference_mhc(weights, batch)

    def sample(self, name: str, like: TensorSpec, generator: torch.Generator) -> torch.Tensor:
        values = super().sample(name, like, generator)
        if name == "projection":
            return values * like.shape[1] ** -0.5
        if name == "scale":  # Away from zero, so that an error in any logit shows.
            return values + values.sign()
        # A baseline may work in place, and is not to make the streams overflow.
        return values.softmax(dim=1) if name == "comb" else values

    def work(self, batch: Streams) -> Work:
        return super().work(batch)._replace(operations=2 * LOGITS * batch.residual.numel())


def reference_mhc(weights: MhcWeights, batch: Streams) -> Streams:
    """Compute the op in plain torch, in float64."""
    constants, dtype = weights.constants, batch.x.dtype
    mixed = batch.comb.double().mT @ batch.residual.double()
    residual = (mixed + batch.post.double() * batch.x.double()[:, None]).to(dtype)

    normal = _normalized(residual.double().flatten(1), constants.rms_eps)
    sizes = [MHC_STREAMS, MHC_STREAMS, MHC_STREAMS**2]
    products = (normal @ weights.projection.double().T).split(sizes, dim=1)
    kinds = zip(products, weights.scale, weights.bias.split(sizes), strict=True)
    pre, post, comb = (product * scale + bias for product, scale, bias in kinds)
    pre, post = pre.sigmoid() + constants.pre_eps, post.sigmoid() * constants.post_gain

    comb = comb.unflatten(1, (MHC_STREAMS, -1)).softmax(dim=2) + constants.sinkhorn_eps
    for dim in [1, *[2, 1] * (constants.iterations - 1)]:
        comb = comb / (comb.sum(dim, keepdim=True) + constants.sinkhorn_eps)

    x = (
        ((pre if batch.pre is None else batch.pre).double()[..., None] * residual)
        .sum(dim=1)
        .to(dtype)
    )
    x = (_normalized(x.double(), constants.norm_eps) * weights.norm).to(dtype)
    next_pre = None if batch.pre is None else pre.float()
    return Streams(x, residual, post.float()[..., None], comb.float(), next_pre)


def _normalized(rows: torch.Tensor, eps: float) -> torch.Tensor:
    return rows * (rows.square().mean(dim=1, keepdim=True) + eps).rsqrt()
