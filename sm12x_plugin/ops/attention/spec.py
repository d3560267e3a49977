"""Describes one of DeepSeek-V4's or V4.1's attention layers, and finds them in a model's config."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.formats import MXFP8, MXFP8_BLOCKS
from sm12x_plugin.core.spec import Case

MAX_ATTENTION_TOKENS = 32
# The widths of a head, of an indexer's head, and of the part of either that RoPE turns.
HEAD, INDEX_HEAD, ROPE = 512, 128, 64
# The side of a block of FP8 weights, and the columns that a word of MXFP8's scales covers.
BLOCK = 128
# The keys in one of V4.1's candidate blocks, and in the smallest group that top-k ranks.
FAN_OUT = 8
# A layer is timed at this context, or at the server's longest. One graph serves every length.
TIMED_CONTEXT = 2**17
_V4_RATIOS, _V41_RATIOS = (0, 4, 128), (0, 1, 2)
_MOST_PICKS = 2048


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
    # The tokens that are compressed into one key. At 0, the layer has only its window.
    ratio: int = 0
    window: int = 128
    # The most tokens in a request.
    context: int = 2**20
    # The indexer's heads, and the keys that it picks for a token.
    index_heads: int = 64
    top_k: int = 512
    # The width to which each group of heads is projected.
    output_rank: int = 1024
    eps: float = 1e-6
    # V4.1's heads have no norm, and its indexer's keys are projections of the compressed ones.
    is_v41: bool = False
    # Most of its layers use an earlier one's compressed keys, or the picks among those too.
    shares: Literal["keys", "picks"] | None = None
    # One of its indexers names this many blocks of keys, and later ones rank only those.
    candidates: int = 0
    names_candidates: bool = False

    def __str__(self) -> str:
        return f"attention (H={self.hidden}, {self.heads} heads, {', '.join(self._kind())})"

    @property
    def key(self) -> str:
        sizes = f"H={self.hidden} rank={self.rank} heads={self.heads}"
        picks = f" top={self.top_k}" * self.has_picks
        context = min(self.context, TIMED_CONTEXT)
        return f"attention {sizes} {' '.join(self._kind())}{picks} context={context}"

    @property
    def has_compressor(self) -> bool:
        return self.ratio > 0 and not self.shares

    @property
    def has_picks(self) -> bool:
        """Whether a token attends only to those compressed keys that an indexer picked."""
        return self.ratio not in (0, _V4_RATIOS[-1])

    @property
    def has_indexer(self) -> bool:
        return self.has_picks and self.shares != "picks"

    @property
    def overlap(self) -> int:
        """The groups of `ratio` tokens that a compressed key is made of."""
        return 2 if self.has_picks and not self.is_v41 else 1

    @property
    def most_compressed(self) -> int:
        """The most compressed keys that a token attends to."""
        keys = self.context // self.ratio if self.ratio else 0
        return min(keys, self.top_k) if self.has_picks else keys

    def state_width(self, key_width: int) -> int:
        """Return the width of a token's values and scores, from which a compressor makes keys."""
        return key_width * self.overlap * (2 if self.ratio > 1 else 1)

    @classmethod
    def from_model(cls, model: Model, ranks: int) -> Iterator[tuple["AttentionSpec", str]]:
        """Yield each kind of layer that a model has, if its projections are in FP8."""
        stored = model.dense.element, model.dense.block, model.dense.scale
        as_mx = [(each.element, each.block, each.scale) for each in (MXFP8, MXFP8_BLOCKS)]
        is_mx = model.is_v41 and stored in as_mx
        if not (model.is_v4 and (is_mx or model.dense.block == (BLOCK, BLOCK))):
            return
        count = model.config.count
        names = "hidden_size", "q_lora_rank", "num_attention_heads", "o_groups"
        hidden, rank, heads, groups = map(count, names)
        if not (hidden and rank and heads and groups) or groups % ranks or heads % groups:
            return
        base = cls(
            hidden,
            rank,
            heads // ranks,
            groups // ranks,
            window=count("sliding_window") or cls.window,
            context=count("max_position_embeddings") or cls.context,
            index_heads=count("index_n_heads") or cls.index_heads,
            top_k=count("index_topk") or cls.top_k,
            output_rank=count("o_lora_rank") or cls.output_rank,
            is_v41=model.is_v41,
        )
        for spec in dict.fromkeys(replace(base, **kind) for kind in _kinds_in(model)):
            if not spec.why_unsupported():
                yield spec, "attention"

    @classmethod
    def examples(cls, full_size: bool) -> dict[str, Case]:
        v4, v41 = cls(4096, 1024, 32, 4), cls(5120, 1280, 16, 2, index_heads=32, is_v41=True)
        if not full_size:
            v4 = cls(128, 128, 2, 1, 0, 16, 1024, index_heads=16, top_k=16, output_rank=128)
            v41 = replace(v4, is_v41=True)
        blocks = _MOST_PICKS if full_size else 8
        specs = {str(ratio): replace(v4, ratio=ratio) for ratio in _V4_RATIOS} | {
            "v41-2": replace(v41, ratio=2),
            "v41-1": replace(v41, ratio=1, candidates=blocks, names_candidates=True),
            "v41-shared-keys": replace(v41, ratio=1, shares="keys", candidates=blocks),
            "v41-shared-picks": replace(v41, ratio=2, shares="picks"),
        }
        return {f"attention-{name}": Case(spec) for name, spec in specs.items()}

    def why_unsupported(self) -> str | None:
        if self.ratio not in (_V41_RATIOS if self.is_v41 else _V4_RATIOS):
            return f"the attention op has no kernel for a compression ratio of {self.ratio}"
        sizes = {"hidden size": self.hidden, "query's rank": self.rank}
        for what, size in (sizes | {"output's rank": self.output_rank}).items():
            if size % BLOCK:
                return f"the {what} is {size}, and the attention op takes multiples of {BLOCK}"
        if not self.has_indexer:
            return None
        if self.index_heads not in (16, 32, 64):
            return f"the indexer has {self.index_heads} heads, and the kernels take 16, 32 or 64"
        for what, count in (("keys", self.top_k), ("blocks", self.candidates or FAN_OUT)):
            if count.bit_count() != 1 or not FAN_OUT <= count <= _MOST_PICKS:
                expected = f"a power of two from {FAN_OUT} to {_MOST_PICKS}"
                return f"the indexer picks {count} {what}, and the kernels take {expected}"
        if 0 < FAN_OUT * self.candidates <= self.top_k:
            return "the indexer's candidates have no more keys than it picks"
        return None

    def _kind(self) -> list[str]:
        kind = ["V4.1"] * self.is_v41 + [f"ratio {self.ratio}"]
        kind += [f"shared {self.shares}"] * bool(self.shares)
        use = "names" if self.names_candidates else "ranks"
        return kind + [f"{use} {self.candidates} candidates"] * bool(self.candidates)


def _kinds_in(model: Model) -> Iterator[dict[str, Any]]:
    """Yield the fields in which each of a model's layers differs from the others."""
    config = model.config

    def listed(name: str) -> list[int]:
        found = config.get(name)
        return [n for n in found if isinstance(n, int)] if isinstance(found, list) else []

    # Transformers rewrites V4's ratios, and engines go by that.
    rates = config.section("compress_rates")
    ratios = listed("compress_ratios") or [rates.count(k) or 0 for k in config.texts("layer_types")]
    first = config.get("candidate_source_layer_id")
    for layer, ratio in enumerate(ratios):
        kind: dict[str, Any] = dict(ratio=ratio)
        if model.is_v41 and ratio:
            if layer not in listed("index_source_layer_ids"):
                kind["shares"] = "picks"
            elif isinstance(first, int) and 0 <= first <= layer:
                blocks = config.count("candidate_topk_blocks") or 0
                kind |= dict(candidates=blocks, names_candidates=layer == first)
            if layer not in listed("kv_source_layer_ids"):
                kind.setdefault("shares", "keys")
        yield kind
