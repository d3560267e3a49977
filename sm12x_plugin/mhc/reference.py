"""The op in plain torch, in float64."""

import torch

from sm12x_plugin.core.layers import MHC_STREAMS
from sm12x_plugin.mhc.args import MhcWeights, Streams


def reference_mhc(weights: MhcWeights, batch: Streams) -> Streams:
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

    is_delayed = batch.pre is not None
    x = ((batch.pre if is_delayed else pre).double()[..., None] * residual).sum(dim=1).to(dtype)
    x = (_normalized(x.double(), constants.norm_eps) * weights.norm).to(dtype)
    return Streams(
        x, residual, post.float()[..., None], comb.float(), pre.float() if is_delayed else None
    )


def _normalized(rows: torch.Tensor, eps: float) -> torch.Tensor:
    return rows * (rows.square().mean(dim=1, keepdim=True) + eps).rsqrt()
