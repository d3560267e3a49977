"""Describes a dense layer, and finds a model's in its config."""

from collections.abc import Iterator
from typing import NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError, Fields
from sm12x_plugin.checkpoint.model import Model, share
from sm12x_plugin.core.formats import FP8_BLOCK, Block, WeightFormat, formats_of, why_no_kernel
from sm12x_plugin.core.spec import Case

# A linear layer's N, K and row stride: offsets within a tile of weights are 32-bit.
MAX_LINEAR_WIDTH = 2**22
MAX_LINEAR_ROWS = 2**24


class LinearSpec(NamedTuple):
    """One rank's share of a dense layer: `groups` matrices of `n` rows and `k` columns."""

    n: int
    k: int
    format: WeightFormat = FP8_BLOCK
    groups: int = 1

    def __str__(self) -> str:
        grouped = f"{self.groups} groups, " if self.groups > 1 else ""
        return f"{self.format.title} linear ({grouped}N={self.n}, K={self.k})"

    @property
    def op(self) -> str:
        return "linear"

    @property
    def key(self) -> str:
        key = f"linear N={self.n} K={self.k}"
        key += " blocks={}x{}".format(*self.block) if self.format.block else ""
        key += f" groups={self.groups}" if self.groups > 1 else ""
        return key + self.format.key_suffix

    @property
    def block(self) -> Block:
        return self.format.block or (1, self.k)

    @property
    def max_tokens(self) -> int:
        """The largest batch, for which offsets among the activations' scales still fit 32 bits."""
        return min(MAX_LINEAR_ROWS, (2**31 - 1) // (self.k // self.block[1] + 1)) // self.groups

    @classmethod
    def from_model(cls, model: Model, ranks: int) -> Iterator[tuple["LinearSpec", str]]:
        for format in (model.dense, *model.other_dense):  # Each is taken to come in every shape.
            if (unsized := cls(128, 128, format)).why_unsupported():
                yield unsized, "dense layers"
            else:
                yield from dense_specs(model._replace(dense=format), ranks).items()

    @classmethod
    def examples(cls, full_size: bool) -> dict[str, Case]:
        # DeepSeek-V3's first projection and shared expert at TP 8, and DeepSeek-V4's wo_a.
        spec = cls(2112, 7168) if full_size else cls(72, 384)
        grouped = cls(1024, 4096, groups=2) if full_size else cls(64, 256, groups=2)
        microscaled = (format for format in formats_of("linear") if format.microscaled)
        return {
            "linear": Case(spec),
            **({"linear-narrow": Case(cls(512, 7168))} if full_size else {}),
            "linear-grouped": Case(grouped),
            "linear-fp16": Case(spec, "float16"),
            **{f"linear-{each.name}": Case(spec._replace(format=each)) for each in microscaled},
        }

    def why_unsupported(self) -> str | None:
        if reason := why_no_kernel(self.format, self.op, "dense layers"):
            return reason
        if self.format.microscaled and self.k % (group := self.block[1]):
            return f"the input size is {self.k}, which splits a group of {group} scaled weights"
        return None


def dense_specs(model: Model, ranks: int) -> dict[LinearSpec, str]:
    """Return one rank's dense layers, each with its role. Raises CheckpointError."""
    if (hidden := model.hidden) is None:
        raise CheckpointError("it lacks hidden_size")
    sizes = list(attention_sizes(model.config, hidden, ranks))
    for width in model.mlp_widths:
        part = share(width, ranks, "an MLP's width")
        sizes += [("gate and up", 2 * part, hidden, 1), ("down", hidden, part, 1)]
    for role, n, k, groups in sizes:
        if not all(1 <= side <= MAX_LINEAR_WIDTH for side in (groups * n, k)):
            sides = f"{n} x {k}; expected sides from 1 to {MAX_LINEAR_WIDTH}"
            raise CheckpointError(f"its {role} layer is {sides}")
    return {LinearSpec(n, k, model.dense, groups): role for role, n, k, groups in sizes}


def attention_sizes(config: Fields, hidden: int, ranks: int) -> Iterator[tuple[str, int, int, int]]:
    """Yield each projection's role, N, K and groups, merged and sharded as both engines do it."""
    if (all_heads := config.count("num_attention_heads")) is None:
        return
    heads = share(all_heads, ranks, "the number of attention heads")
    q_rank, kv_rank = config.count("q_lora_rank"), config.count("kv_lora_rank")
    head = config.count("head_dim") or hidden // all_heads
    o_rank, o_groups = config.count("o_lora_rank"), config.count("o_groups")
    if q_rank and o_rank and o_groups:  # DeepSeek-V4.
        groups = share(o_groups, ranks, "o_groups")
        yield "wq_a and wkv", q_rank + head, hidden, 1
        yield "wq_b", heads * head, q_rank, 1
        yield "wo_a", o_rank, heads * head // groups, groups
        yield "wo_b", hidden, groups * o_rank, 1
    elif kv_rank:  # Multi-head latent attention.
        parts = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        plain, rotary, value = (config.count(part) or 0 for part in parts)
        yield "q_a and kv_a", (q_rank or 0) + kv_rank + rotary, hidden, 1
        yield "q_b", heads * (plain + rotary), q_rank or hidden, 1
        yield "kv_b", heads * (plain + value), kv_rank, 1
        yield "o", hidden, heads * value, 1
    else:
        kv_heads = max(1, (config.count("num_key_value_heads") or all_heads) // ranks)
        gated = 2 if config.get("attn_output_gate") else 1
        yield "qkv", (gated * heads + 2 * kv_heads) * head, hidden, 1
        yield "o", hidden, heads * head, 1
    index_heads, index_head = config.count("index_n_heads"), config.count("index_head_dim")
    if q_rank and index_heads and index_head:
        yield "indexer", index_heads * index_head, q_rank, 1
