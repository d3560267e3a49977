"""Every large matrix that one rank holds, under the names that checkpoints give it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError, Fields
from sm12x_plugin.checkpoint.layers import attention_sizes, share
from sm12x_plugin.checkpoint.model import Model

EXPERTS, ATTENTION, MLP, EMBEDDINGS, OTHER = "experts", "attention", "MLP", "embeddings", "other"
MOST_LAYERS = 1024

# Keys by which a config departs from the layouts that are counted here.
_OTHER_LAYOUTS = re.compile(
    r"moe_layer|mlp_only|sparse_step|hybrid|block_type|interleave_moe|latent|linear_attn_config"
    r"|block_configs"
)
# By role. The parts of a merged layer have one format, so the first stands for all.
_PROJECTIONS = {
    "wq_a and wkv": "wq_a",
    "q_a and kv_a": "kv_a_proj_with_mqa",
    "q_b": "q_b_proj",
    "kv_b": "kv_b_proj",
    "qkv": "q_proj",
    "o": "o_proj",
    "indexer": "indexer.wq_b",
}


class Matrix(NamedTuple):
    part: str
    # Its weights on the rank.
    size: float
    # Each spelling of its name. One without any is never quantized, and has 16 bits.
    names: tuple[str, ...] = ()


def layer_count(model: Model) -> int | None:
    """None for a layout that is not known. Raises CheckpointError."""
    config, count = model.config, model.config.count("num_hidden_layers")
    if count and count > MOST_LAYERS:
        raise CheckpointError(f"it has {count} layers, and the limit is {MOST_LAYERS}")
    usual: tuple[object, ...] = None, False, 1, [], _mlp_kinds(config)
    departs = any(_OTHER_LAYOUTS.search(name) and config.get(name) not in usual for name in config)
    return count if model.hidden and not (departs or config.get("enable_moe_block")) else None


def draft_count(model: Model) -> int:
    """The layers for multi-token prediction, which come after the model's own."""
    names = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"
    return min(model.config.count(*names) or 0, MOST_LAYERS)


def dspark_tokens(model: Model) -> int | None:
    """Return the tokens that the checkpoint's DSpark drafter proposes at once, if it has one."""
    return model.config.count("dspark_block_size")


def is_linear_attention(model: Model, index: int) -> bool:
    return _of_layer(model.config.get("layer_types"), index) == "linear_attention"


def compression(model: Model, index: int) -> tuple[int, bool]:
    """DeepSeek-V4: the tokens that share an entry of the layer's cache, and if it is indexed.

    0 for a layer without a cache of its own.
    """
    config = model.config
    ratios = config.get("compress_ratios") if config.count("compress_ratios") else None
    ratio = _of_layer(ratios, index) or 0
    if not isinstance(owners := config.get("kv_source_layer_ids"), list):
        return ratio, ratio == 4
    indexed = config.get("index_source_layer_ids")
    return ratio * (index in owners), isinstance(indexed, list) and index in indexed


def of_layer(model: Model, index: int, ranks: int, attention_ranks: int) -> Iterator[Matrix]:
    """Raises CheckpointError."""
    is_draft = index >= (model.config.count("num_hidden_layers") or 0)
    roots = ["model.layers", "layers"] if model.is_v4 else ["model.layers"]
    if model.config.get("vision_config") is not None:
        roots += ["model.language_model.layers", "language_model.model.layers"]
    layers = [f"{root}.{index}" for root in roots] + ["mtp.0", "mtp.layers.0"] * is_draft
    for part, size, names in (
        *_attention(model, index, attention_ranks),
        *_feed_forward(model, index, ranks),
    ):
        yield Matrix(part, size, _spell(layers, names))


def outside_layers(model: Model, ranks: int) -> Iterator[Matrix]:
    config = model.config
    table = (model.hidden or 0) * (config.count("vocab_size") or 0) / ranks
    yield Matrix(EMBEDDINGS, table)
    if not config.get("tie_word_embeddings"):
        yield Matrix(EMBEDDINGS, table, ("lm_head",))
    yield from _vision(model, ranks)


def _vision(model: Model, ranks: int) -> Iterator[Matrix]:
    """MiniMax-M3's config may leave the sizes to Transformers' defaults."""
    vision, is_m3 = model.config.section("vision_config"), model.outer_type == "minimax_m3_vl"
    depth = vision.count("depth", "num_hidden_layers") or 32 * is_m3
    hidden = vision.count("hidden_size") or 1280 * is_m3
    inner = vision.count("intermediate_size") or 4 * hidden
    yield Matrix(OTHER, depth * (4 * hidden + 2 * inner) * hidden / ranks)
    if is_m3:  # Two MLPs, of which the second takes four patches at once.
        text = model.hidden or 0
        yield Matrix(OTHER, (hidden + 6 * text) * text / ranks)


def _attention(model: Model, index: int, ranks: int) -> Iterator[Matrix]:
    config, hidden = model.config, model.hidden or 0
    if is_linear_attention(model, index):
        keys, values = (
            share(config.count(f"linear_num_{kind}_heads") or 0, ranks, f"linear_num_{kind}_heads")
            * (config.count(f"linear_{kind}_head_dim") or 0)
            for kind in ("key", "value")
        )
        names = _spell(["linear_attn"], ["in_proj_qkv", "in_proj_qkvz"])
        yield Matrix(ATTENTION, 2 * (keys + values) * hidden, names)
        yield Matrix(ATTENTION, values * hidden, ("linear_attn.out_proj",))
        return
    blocks = ["self_attn", "attn"] if model.is_v4 else ["self_attn"]
    ratio, is_indexed = compression(model, index) if model.is_v4 else (0, model.has_indexer)
    for role, n, k, groups in attention_sizes(config, hidden, ranks):
        if role != "indexer" or is_indexed:
            yield Matrix(ATTENTION, n * k * groups, _spell(blocks, [_PROJECTIONS.get(role, role)]))
    # A compressor makes values and gates, for two overlapping windows at a ratio of 4.
    outputs = {0: 0, 1: 1, 4: 4}.get(ratio, 2)
    rows = outputs * (config.count("head_dim") or 0)
    if is_indexed:
        rows += (4 if ratio == 4 else 1) * (config.count("index_head_dim") or 0)
        rows += config.count("index_n_heads") or 0
    yield Matrix(ATTENTION, rows * hidden)
    if streams := config.count("hc_mult"):  # Two hyper-connections, in float32.
        yield Matrix(OTHER, 2 * 2 * (2 + streams) * streams * streams * hidden)


def _feed_forward(model: Model, index: int, ranks: int) -> Iterator[Matrix]:
    config, experts, hidden = model.config, model.experts, model.hidden or 0
    blocks = ["mlp", "ffn" if model.is_v4 else "block_sparse_moe"]

    def mlp(part: str, owners: Sequence[str], width: int) -> Iterator[Matrix]:
        for count, names in ((2, ["gate_proj", "w1"]), (1, ["down_proj", "w2"])):
            yield Matrix(part, count * hidden * width / ranks, _spell(owners, names))

    kind = _of_layer(_mlp_kinds(config), index)
    first = config.count("first_k_dense_replace", "num_dense_layers") or 0
    if experts is None or kind in (0, "dense") or (kind is None and index < first):
        width = config.count("dense_intermediate_size", "intermediate_size") or 0
        yield from mlp(MLP, blocks[:1], width)
        return
    # Both engines pad the rows of GPT-OSS's experts.
    padding = -(-hidden // 256) * 256 / hidden if model.model_type == "gpt_oss" and hidden else 1
    names = [f"{block}.experts.0" for block in blocks]
    yield from mlp(EXPERTS, names, int(experts.number * experts.inner * padding))
    shared = config.count("shared_expert_intermediate_size", "shared_intermediate_size")
    if shared := shared or (config.count("n_shared_experts") or 0) * experts.inner:
        yield from mlp(MLP, _spell(blocks, ["shared_experts", "shared_expert"]), shared)
    yield Matrix(OTHER, experts.number * hidden)


def _mlp_kinds(config: Fields) -> list[object] | None:
    listed = map(config.get, ("moe_layer_freq", "mlp_layer_types"))
    return next((kinds for kinds in listed if isinstance(kinds, list)), None)


def _of_layer(values: object, index: int) -> Any:
    return values[index] if isinstance(values, list) and index < len(values) else None


def _spell(owners: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(".".join, itertools.product(owners, names)))
