"""Sends a batch for a MoE block to our kernels, or leaves it to the engine's parts."""

from collections.abc import Callable

import torch

from sm12x_plugin.autotune.bind import BoundLayer, Offer, bind
from sm12x_plugin.autotune.server import Server
from sm12x_plugin.ops.base import for_each
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe_block import op as block
from sm12x_plugin.ops.moe_block.args import BlockWeights, Tokens, validate
from sm12x_plugin.ops.moe_block.reference import reference_routes
from sm12x_plugin.ops.moe_block.synthetic import normal_tokens
from sm12x_plugin.policy.decide import Baseline

_TOKENS_TO_ROUTE = 64
# Two routers may part on a few tokens, where experts tie or nearly so.
_MOST_PARTED, _MOST_WEIGHT_ERROR = 8, 0.02


def bind_block(
    server: Server,
    weights: BlockWeights,
    batch: Tokens,
    baseline: Baseline,
    in_parts: Callable[[Tokens], torch.Tensor],
    route: Callable[[Tokens], Batch],
) -> BoundLayer:
    """Return the bound layer for calls like this one.

    `in_parts` is the engine's block as it would run without this op, and `route` is its router.
    """
    if (layer := server.layers.get(key := (block.signature(weights, batch), baseline))) is not None:
        return layer
    like = for_each(batch, lambda rows: rows[:1].clone())

    def describe() -> block.MoeBlockOp:
        validate(weights, like)
        return block.MoeBlockOp(weights, like)

    offer = Offer(
        describe,
        weights.experts.format,
        baseline,
        lambda _, batch: in_parts(batch),
        trial=lambda: _why_routes_differ(weights, like, route),
    )
    return bind(server, key, offer, batch.x, len(batch.x))


def _why_routes_differ(
    weights: BlockWeights, like: Tokens, route: Callable[[Tokens], Batch]
) -> str | None:
    """Compare the routers alone. In the block's output, the shared expert could hide a fault."""
    spec, generator = weights.spec, torch.Generator(like.x.device).manual_seed(0)
    batch = normal_tokens(spec, like, _TOKENS_TO_ROUTE, generator)
    # Under small logits, the bias would choose the same experts for every token.
    batch.x.div_(weights.router.weight.float().norm(dim=1).mean().clamp(min=1e-3))
    if batch.token_ids is not None and spec.router.first_image_token:
        batch.token_ids[::4] = spec.router.first_image_token

    def by_expert(routes: Batch) -> torch.Tensor:
        assert routes.topk_weights is not None
        table = like.x.new_zeros(_TOKENS_TO_ROUTE, 1 + spec.scores, dtype=torch.float32)
        return table.scatter_add(1, 1 + routes.topk_ids.long(), routes.topk_weights.float())

    ours, theirs = by_expert(reference_routes(weights.router, batch)), by_expert(route(batch))
    agree = (ours - theirs).norm(dim=1) <= _MOST_WEIGHT_ERROR * theirs.norm(dim=1)
    if (parted := _TOKENS_TO_ROUTE - int(agree.sum())) > _MOST_PARTED:
        return f"the two routers differ for {parted} of {_TOKENS_TO_ROUTE} tokens"
    return None
