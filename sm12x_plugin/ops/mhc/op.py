"""The hyper-connections op. The residual is four streams, which sublayers read and write mixed."""

from typing import Any, NamedTuple

import torch

from sm12x_plugin.ops.base import Work
from sm12x_plugin.ops.mhc import kernels
from sm12x_plugin.ops.mhc.spec import LOGITS, MAX_MHC_TOKENS, MHC_COLUMNS, MHC_STREAMS, MhcSpec
from sm12x_plugin.ops.table import TableOp, Tensors, TensorSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain
from sm12x_plugin.runtime.schedules import Schedule

# One for each of an SM's schedulers, as every warp repeats Sinkhorn's scalar steps.
_WARPS = 4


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
    """The tokens in a tile of the projection. With more than one, it runs on the 16-bit MMA."""

    tokens: int

    def __str__(self) -> str:
        return f"mhc-{self.tokens}"


class MhcOp(TableOp[MhcWeights, Streams, Plan]):
    """The op for one hidden size. None of its sums is exact, but float32 leaves little to round."""

    spec: MhcSpec
    Weights, Batch, Outputs = MhcWeights, Streams, Streams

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
        partials = TensorSpec(torch.float32, (tokens, kernels.SUMS.value, hidden // MHC_COLUMNS))
        return Tensors(weights, batch, batch, {"partials": partials})

    def plans(self, device: Device) -> Schedule[Plan]:
        return (8, Plan(1)), (MAX_MHC_TOKENS, Plan(16))

    def build(
        self,
        plan: Plan,
        device: Device,
        weights: MhcWeights,
        batch: Streams,
        out: Streams,
        *scratch: torch.Tensor,
    ) -> list[Launch]:
        (partials,), (tokens, hidden) = scratch, batch.x.shape
        given: dict[str, Any] = weights._asdict() | batch._asdict()
        given |= {f"new_{name}": tensor for name, tensor in out._asdict().items()}
        given |= {name.upper(): value for name, value in weights.constants._asdict().items()}
        given |= dict(partials=partials, tokens=tokens, H=hidden, PARTS=partials.shape[-1])
        given |= dict(BLOCK_T=plan.tokens, BLOCK_H=MHC_COLUMNS)

        def launch(kernel: Any, programs: int) -> Launch:
            arguments = {name: given[name] for name in kernel.arg_names if name != "PDL"}
            return Launch(kernel, programs, arguments | {"num_warps": _WARPS})

        project = launch(kernels.mhc_project_kernel, given["PARTS"] * ceil_div(tokens, plan.tokens))
        mix = launch(kernels.mhc_mix_kernel, 3 * tokens)
        return chain([project, mix], device, may_start_early=True)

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
