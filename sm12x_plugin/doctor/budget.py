"""What a card's memory goes to, and the context that is left room for."""

import contextlib
from types import ModuleType
from typing import NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.weights import Weights, draft_bytes, weights_of
from sm12x_plugin.policy.deployment import Deployment
from sm12x_plugin.policy.memory import cache_bytes_per_token

# With room for less, a model does not count as fitting.
SHORTEST_CONTEXT = 4096


class Budget(NamedTuple):
    """Of one card, in bytes."""

    weights: Weights
    draft: int = 0
    # The rest is None for a card whose memory is not known.
    fraction: float | None = None
    cache: int | None = None
    # Of one request, and at most the model's own.
    context: int | None = None
    is_whole_context: bool = False

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())

    def holds(self, tokens: int) -> bool:
        return self.context is None or self.is_whole_context or self.context >= tokens


def budget_of(engine: ModuleType, deployment: Deployment) -> Budget | None:
    """None where the layout, a format or one of the user's flags is beyond the estimate."""
    if not any(map(engine.COMMAND.OTHER_MEMORY.fullmatch, deployment.launch.flags())):
        with contextlib.suppress(CheckpointError):  # Heads that do not divide have their own trap.
            return _budget(engine, deployment)
    return None


def _budget(engine: ModuleType, deployment: Deployment) -> Budget | None:
    model, launch, command = engine.as_loaded(deployment), deployment.launch, engine.COMMAND
    if not (whole := weights_of(model, launch.ranks)):
        return None
    drafts = any(map(command.SPECULATES.fullmatch, launch.flags()))
    found = Budget(
        {key: size // launch.stages for key, size in whole.items()},
        draft_bytes(model, launch.ranks) if drafts else 0,
    )
    if not deployment.card.memory_bytes:
        return found
    held = found.weight_bytes + found.draft
    per_token = cache_bytes_per_token(model, launch.ranks, launch.cache_dtype) / launch.stages or 1
    if drafts:  # Their layer has a cache too.
        per_token *= 1 + 1 / (model.config.count("num_hidden_layers") or 1)
    longest = model.config.count("max_position_embeddings") or SHORTEST_CONTEXT
    longest = max(longest, launch.context or 0)
    fraction = launch.fraction or command.fraction(deployment, held, longest * per_token)
    cache = max(0, command.cache_bytes(deployment, held, fraction))
    context = min(longest, int(cache / per_token))
    return found._replace(
        fraction=fraction, cache=cache, context=context, is_whole_context=context == longest
    )
