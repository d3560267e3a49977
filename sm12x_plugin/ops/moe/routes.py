"""Draws made-up routes for timing. How much tokens share decides how many experts a call reads."""

import torch

from sm12x_plugin.core.spec import MODEL_ROUTING

# A request's last token and five drafts.
REQUEST_TOKENS = 6
# How often a token has its request's luck with an expert, and not its own. With 6 of 256 experts,
# two tokens of a request then share 26%, as neighbours do in a trace of GLM-4.7-Flash
# (https://github.com/ml-explore/mlx-lm/pull/1485).
_COMMON_LUCK = 0.53
# The standard deviation of an expert's log-popularity. Tokens of unrelated texts then share 1.6
# times what uniform routing gives, as in granite-3.1-1b-a400m.
_POPULARITY_SPREAD = 0.7


def draw(
    routing: str, tokens: int, experts: int, top_k: int, generator: torch.Generator
) -> torch.Tensor:
    """Return [tokens, top_k] ids, with no expert twice in a row. Low ids are the popular ones."""
    device = generator.device

    def uniform(rows: int) -> torch.Tensor:
        return torch.rand(rows, experts, generator=generator, device=device, dtype=torch.float32)

    rank, luck = torch.arange(1, experts + 1, device=device, dtype=torch.float32), uniform(tokens)
    popularity = 1 / rank if routing == "skewed" else torch.ones_like(rank)
    if routing == MODEL_ROUTING:
        popularity = torch.exp(-_POPULARITY_SPREAD * torch.special.ndtri(rank / (experts + 1)))
        luck = torch.where(uniform(tokens) < _COMMON_LUCK, by_request(uniform(tokens)), luck)
    return (luck.log() / popularity).topk(top_k).indices


def by_request(rows: torch.Tensor) -> torch.Tensor:
    """Give each token the row of its request's first token."""
    return rows[::REQUEST_TOKENS].repeat_interleave(REQUEST_TOKENS, 0)[: len(rows)]
