"""The bytes that a model's weights take on one rank, from its config."""

import re
from typing import NamedTuple

from sm12x_plugin.checkpoint.layers import attention_sizes
from sm12x_plugin.checkpoint.model import Model

GIB = 2**30

# Keys by which a config departs from experts in every layer, in ways that are not counted here.
_OTHER_LAYOUTS = re.compile(
    r"moe_layer|mlp_only|sparse_step|hybrid|block_type|interleave_moe|latent"
)


class Weights(NamedTuple):
    """Bounds, since a checkpoint may leave any of its dense layers unquantized."""

    least: int
    most: int


def weights_of(
    model: Model, ranks: int, attention_ranks: int, stages: int = 1, drafts: bool = False
) -> Weights | None:
    """None for a format or layout that is not known. Raises CheckpointError."""
    config, hidden, experts = model.config, model.hidden, model.experts
    layers, sparse = config.count("num_hidden_layers"), _layers_with_experts(model)
    formats = [model.dense, experts.format] if experts else [model.dense]
    if not (hidden and layers) or sparse is None or not all(format.bits for format in formats):
        return None
    drafted = (config.count("num_nextn_predict_layers") or 0) if drafts and experts else 0
    layers, sparse = layers + drafted, sparse + drafted

    def mlp(width: int | None) -> float:
        return 3 * hidden * (width or 0) / ranks

    attention = sum(n * k * g for _, n, k, g in attention_sizes(config, hidden, attention_ranks))
    plain_width = config.count("dense_intermediate_size", "intermediate_size")
    dense = layers * attention + (layers - sparse) * mlp(plain_width)
    fixed = 2 * 2 * hidden * (config.count("vocab_size") or 0) / ranks
    if config.get("tie_word_embeddings"):
        fixed /= 2
    if experts:
        shared = config.count("shared_expert_intermediate_size", "shared_intermediate_size")
        dense += sparse * mlp(shared or (config.count("n_shared_experts") or 0) * experts.inner)
        fixed += (
            sparse
            * experts.number
            * (mlp(experts.inner) * experts.format.bytes_per_weight + 2 * hidden)
        )
    narrowest = model.dense.bytes_per_weight
    widest = narrowest if model.producer == "native" else 2
    least, most = ((fixed + dense * each) / stages for each in (narrowest, widest))
    # Norms, scales and buffers are not counted.
    return Weights(int(0.99 * least), int(1.01 * most))


def _layers_with_experts(model: Model) -> int | None:
    config = model.config
    if model.experts is None:
        return 0
    for name in ("moe_layer_freq", "mlp_layer_types"):
        if isinstance(kinds := config.get(name), list):
            return sum(kind not in (0, "dense") for kind in kinds)
    if any(
        _OTHER_LAYOUTS.search(name) and config.get(name) not in (None, 1, []) for name in config
    ):
        return None
    dense_first = config.count("first_k_dense_replace", "num_dense_layers") or 0
    return max(0, (config.count("num_hidden_layers") or 0) - dense_first)
