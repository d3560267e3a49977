"""Sends a batch for a MoE block to our kernels, or leaves it to the engine's parts."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from sm12x_plugin.autotune.bind import BoundLayer, Offer, bind
from sm12x_plugin.autotune.server import Server
from sm12x_plugin.ops.base import for_each
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.spec import MOST_GROUPED_TOKENS
from sm12x_plugin.ops.moe_block import op as block
from sm12x_plugin.ops.moe_block.args import BlockWeights, Tokens, validate
from sm12x_plugin.ops.moe_block.plan import Plan
from sm12x_plugin.ops.moe_block.reference import reference_routes
from sm12x_plugin.ops.moe_block.synthetic import normal_tokens
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.arguments import UnsupportedError

# How the log names a block.
WHAT = "this router and shared expert"
_TOKENS_TO_ROUTE = 64
# Two routers may part on a few tokens, where experts tie or nearly so.
_MOST_PARTED, _MOST_WEIGHT_ERROR = 8, 0.02


class Block(ABC):
    """One of an engine's MoE blocks. Its weights are read at each call, as they may be replaced."""

    def __init__(self, server: Server, baseline: Baseline) -> None:
        self.server, self.baseline, self.is_bound = server, baseline, False

    @abstractmethod
    def weights(self) -> BlockWeights:
        """Return the block's tensors as our op takes them. Raises UnsupportedError."""

    @abstractmethod
    def padding(self, x: torch.Tensor) -> torch.Tensor | None:
        """Return the mask of the running batch's rows that are padding, if the engine knows any."""

    @abstractmethod
    def in_parts(self, batch: Tokens) -> torch.Tensor:
        """Run a made-up batch as the engine would without our op, and leave the batch as it is."""

    @abstractmethod
    def route(self, batch: Tokens) -> Batch:
        """Run the engine's router on a made-up batch."""

    def try_run(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> torch.Tensor | None:
        """Run a batch on our op, or return None if the engine's parts are to run it."""
        if not (self.is_bound and 0 < len(x) <= MOST_GROUPED_TOKENS):
            return None
        if (call := self.planned(x, token_ids)) is None:
            return None
        weights, batch, plan = call
        return block.execute(weights, batch, torch.empty_like(batch.x), plan)

    def bind_once(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> None:
        """Bind the block after its parts have run, so that they race with their own kernels."""
        if not self.is_bound:
            self.is_bound = True
            self.planned(x, token_ids)

    def planned(
        self, x: torch.Tensor, token_ids: torch.Tensor | None
    ) -> tuple[BlockWeights, Tokens, Plan] | None:
        """Return a call as our op takes it, or None if the engine's parts are to run it."""
        try:
            weights = self.weights()
        except UnsupportedError as error:
            self.server.leave(WHAT, error)
            return None
        padding, unmarked = self.padding(x), _no_padding(x.device)[: len(x)]
        token_ids = token_ids if weights.router.spec.needs_token_ids else None
        batch = Tokens(x.contiguous(), unmarked if padding is None else padding, token_ids)
        plan = self._bound(weights, batch).plan_for(x, len(x))
        return plan and (weights, batch, plan)

    def _bound(self, weights: BlockWeights, batch: Tokens) -> BoundLayer:
        key = block.signature(weights, batch), self.baseline
        if (layer := self.server.layers.get(key)) is not None:
            return layer
        like = for_each(batch, lambda rows: rows[:1].clone())

        def describe() -> block.MoeBlockOp:
            validate(weights, like)
            return block.MoeBlockOp(weights, like)

        offer = Offer(
            describe,
            weights.experts.format,
            self.baseline,
            lambda _, batch: self.in_parts(batch),
            trial=lambda: _why_routes_differ(weights, like, self.route),
        )
        return bind(self.server, key, offer, batch.x, len(batch.x))


def made_of(whole: Baseline, *parts: Baseline | None) -> Baseline:
    """Return a block's baseline, which waits for FlashInfer's tuning if a part may call that."""
    if any(part and part.backend.startswith("flashinfer") for part in parts):
        return whole._replace(backend=f"flashinfer_{whole.backend}")
    return whole


@functools.cache
def _no_padding(device: torch.device) -> torch.Tensor:
    """Return a mask without padding. A first call makes it, outside any graph or sleep pool."""
    return torch.zeros(MOST_GROUPED_TOKENS, dtype=torch.bool, device=device)


def _why_routes_differ(
    weights: BlockWeights, like: Tokens, route: Callable[[Tokens], Batch]
) -> str | None:
    """Compare the routers alone. In the block's output, the shared expert could hide a fault."""
    spec, generator = weights.spec, torch.Generator(like.x.device).manual_seed(0)
    batch = normal_tokens(spec, like, _TOKENS_TO_ROUTE, generator)
    # Under small logits, the bias would choose the same experts for every token.
    batch.x.div_(weights.router.weight.float().norm(dim=1).mean().clamp(min=1e-3))
    if batch.token_ids is not None and spec.router.image_tokens:
        batch.token_ids[::4] = spec.router.image_tokens[-1]

    def by_expert(routes: Batch) -> torch.Tensor:
        assert routes.topk_weights is not None
        table = like.x.new_zeros(_TOKENS_TO_ROUTE, 1 + spec.scores, dtype=torch.float32)
        return table.scatter_add(1, 1 + routes.topk_ids.long(), routes.topk_weights.float())

    ours, theirs = by_expert(reference_routes(weights.router, batch)), by_expert(route(batch))
    agree = (ours - theirs).norm(dim=1) <= _MOST_WEIGHT_ERROR * theirs.norm(dim=1)
    if (parted := _TOKENS_TO_ROUTE - int(agree.sum())) > _MOST_PARTED:
        return f"the two routers differ for {parted} of {_TOKENS_TO_ROUTE} tokens"
    return None
