"""Sends a batch for a layer of experts to our kernels, or leaves it to the baseline."""

import logging

import torch

from sm12x_plugin.autotune.bind import (
    BoundLayer,
    CannotRunError,
    EngineKernel,
    Offer,
    bind,
    flashinfer_is_tuning,
    is_capturing,
)
from sm12x_plugin.autotune.server import Server
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.base import for_each
from sm12x_plugin.ops.moe import op as moe
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.validate import validate
from sm12x_plugin.policy.decide import Baseline, has_fallback


def try_experts(
    server: Server,
    weights: MoeWeights,
    batch: Batch,
    out: torch.Tensor,
    baseline: Baseline | None = None,
    kernel: EngineKernel | None = None,
    scratch: torch.Tensor | None = None,
    largest_input: float | None = None,
) -> bool:
    """Run a batch into `out`, or write nothing and return False if the baseline is to run it."""

    def describe() -> moe.MoeOp:
        validate(weights, batch, out, may_be_packed=True)
        return moe.MoeOp(weights, batch)

    key, x = (moe.signature(weights, batch, out), baseline), batch.x
    if (layer := server.layers.get(key)) is None:
        offer = Offer(describe, weights.format, baseline, kernel, largest_input)
        layer = bind(server, key, offer, x, len(x))
    if (plan := layer.plan_for(x, len(x))) is None:
        if not has_fallback(weights.format, baseline):
            raise CannotRunError(layer.why, "moe")
        return False
    if kernel and len(x) > server.largest_batches.get(weights.w2.data_ptr(), 0):
        _size_workspace(layer, weights, batch, kernel)
    if out.numel():
        moe.execute(weights, batch, out, plan, scratch)
    return True


def decline(
    server: Server, format: WeightFormat, why: object, baseline: Baseline | None = None
) -> None:
    """Leave a call to the baseline, or raise CannotRunError if that cannot read the weights."""
    if not has_fallback(format, baseline):
        raise CannotRunError(why, "moe")
    server.leave("this layer", why, logging.WARNING)


def _size_workspace(
    layer: BoundLayer, weights: MoeWeights, batch: Batch, kernel: EngineKernel
) -> None:
    """Run the baseline on the largest part of this batch that it would keep.

    An engine sizes a workspace by the largest batch of its warm-up, which may be ours, and then
    locks it. Each layer does this, as a draft's have a workspace of their own.
    """
    if is_capturing(batch.x) or flashinfer_is_tuning():
        return
    tokens, largest, address = len(batch.x), layer.server.largest_batches, weights.w2.data_ptr()
    seen, largest[address] = largest.get(address, 0), tokens
    if kept := [most for most, (plan, _) in layer.table if not plan and seen < most < tokens]:
        kernel(weights, for_each(batch, lambda rows: rows[: kept[-1]]))
