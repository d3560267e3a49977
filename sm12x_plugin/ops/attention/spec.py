"""Describes one of DeepSeek-V4's attention layers, and finds them in a model's config."""

from collections.abc import Iterator
from dataclasses import dataclass

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.spec import Case

MAX_ATTENTION_TOKENS = 32
# The widths of a head, of an indexer's head, and of the part of either that RoPE turns.
HEAD, INDEX_HEAD, ROPE = 512, 128, 64
# The side of a block of FP8 weights, and the columns that share a scale in the op's output.
BLOCK = 128
# A layer with the first ratio has only its window, and one with the second has an indexer.
RATIOS = (1, 4, 128)
# Top-k narrows its choice by this factor in each of up to three rounds.
FAN_OUT, ROUNDS = 8, 3
# A layer is timed at this context, or at the server's longest. One graph serves every length, and
# the op gains less the longer that is.
TIMED_CONTEXT = 2**17
_MOST_PICKS = 1024


@dataclass(frozen=True)
class AttentionSpec:
    """One rank's share of an attention layer."""

    op, format, max_tokens = "attention", None, MAX_ATTENTION_TOKENS

    hidden: int
    # The width of the low-rank query.
    rank: int
    heads: int
    # The output projection takes the heads in this many groups.
    groups: int
    # The tokens that are compressed into one key.
    ratio: int = 1
    window: int = 128
    # The most tokens in a request.
    context: int = 2**20
    # The indexer's heads, and the keys that it picks for a token.
    index_heads: int = 64
    top_k: int = 512
    eps: float = 1e-6

    def __str__(self) -> str:
        return f"attention (H={self.hidden}, {self.heads} heads, ratio {self.ratio})"

    @property
    def key(self) -> str:
        sizes = f"H={self.hidden} rank={self.rank} heads={self.heads} ratio={self.ratio}"
        picks = f" top={self.top_k}" * self.has_indexer
        return f"attention {sizes}{picks} context={min(self.context, TIMED_CONTEXT)}"

    @property
    def has_indexer(self) -> bool:
        return self.ratio == RATIOS[1]

    @property
    def overlap(self) -> int:
        """The groups of `ratio` tokens that a compressed key is made of."""
        return 2 if self.has_indexer else 1

    @property
    def most_compressed(self) -> int:
        """The most compressed keys that a token attends to."""
        keys = self.context // self.ratio if self.ratio > 1 else 0
        return min(keys, self.top_k) if self.has_indexer else keys

    @classmethod
    def from_model(cls, model: Model, ranks: int) -> Iterator[tuple["AttentionSpec", str]]:
        """Yield a layer for each of the model's ratios, if its projections are in block FP8."""
        if not model.is_v4 or model.is_v41 or model.dense.block != (BLOCK, BLOCK):
            return
        count, ratios = model.config.count, model.config.get("compress_ratios")
        if not isinstance(ratios, list):  # Transformers rewrites them, and engines go by that.
            rates = model.config.section("compress_rates")
            ratios = [rates.count(kind) or 0 for kind in model.config.texts("layer_types")]
        names = "hidden_size", "q_lora_rank", "num_attention_heads", "o_groups"
        hidden, rank, heads, groups = map(count, names)
        if not (hidden and rank and heads and groups) or groups % ranks or heads % groups:
            return
        for ratio in (r for r in RATIOS if r in ratios or (r == 1 and 0 in ratios)):
            spec = cls(
                hidden,
                rank,
                heads // ranks,
                groups // ranks,
                ratio,
                count("sliding_window") or cls.window,
                count("max_position_embeddings") or cls.context,
                count("index_n_heads") or cls.index_heads,
                count("index_topk") or cls.top_k,
            )
            if not spec.why_unsupported():
                yield spec, "attention"

    @classmethod
    def examples(cls, full_size: bool) -> dict[str, Case]:
        sizes = (4096, 1024, 32, 4) if full_size else (128, 128, 2, 1)
        small = {} if full_size else dict(window=16, context=1024, index_heads=16, top_k=16)
        return {f"attention-{ratio}": Case(cls(*sizes, ratio, **small)) for ratio in RATIOS}

    def why_unsupported(self) -> str | None:
        if self.ratio not in RATIOS:
            return f"the attention op has no kernel for a compression ratio of {self.ratio}"
        for what, size in (("hidden size", self.hidden), ("query's rank", self.rank)):
            if size % BLOCK:
                return f"the {what} is {size}, and the attention op takes multiples of {BLOCK}"
        if not self.has_indexer:
            return None
        if self.index_heads not in (16, 32, 64):
            return f"the indexer has {self.index_heads} heads, and the kernels take 16, 32 or 64"
        if self.top_k.bit_count() != 1 or not FAN_OUT <= self.top_k <= _MOST_PICKS:
            expected = f"a power of two from {FAN_OUT} to {_MOST_PICKS}"
            return f"the indexer picks {self.top_k} keys, and the kernels take {expected}"
        if self.context > (longest := self.ratio * self.top_k * FAN_OUT**ROUNDS):
            return f"a context of {self.context} tokens is over top-k's limit of {longest}"
        return None
