"""A model's layers, from a Hugging Face config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError, Fields
from sm12x_plugin.checkpoint.quantization import formats_of, leaves_any
from sm12x_plugin.core.formats import WeightFormat

_MOST_LAYERS = 1024
_ROOTS = "model.layers", "layers", "model.language_model.layers", "language_model.model.layers"


class Experts(NamedTuple):
    format: WeightFormat
    number: int
    top_k: int
    inner: int
    activation: str


class Model(NamedTuple):
    architecture: str
    model_type: str
    dtype: str
    producer: str
    hidden: int | None
    dense: WeightFormat
    # The inner widths of the dense MLPs and shared experts, which tensor parallelism splits.
    mlp_widths: tuple[int, ...]
    experts: Experts | None
    # Sparse attention, as in DeepSeek-V3.2 and V4.
    has_indexer: bool
    # For what only some commands need, so that an odd value there stops no other.
    config: Fields
    quantization: Fields
    other_dense: tuple[WeightFormat, ...]
    # That of the whole model, where `model_type` is its language model's.
    outer_type: str

    @property
    def is_v4(self) -> bool:
        """Whether it is DeepSeek-V4, or a later model of its line."""
        return self.model_type.startswith("deepseek_v4")

    @property
    def is_v41(self) -> bool:
        return self.model_type.startswith("deepseek_v41")

    @property
    def dspark_tokens(self) -> int | None:
        """The tokens that the checkpoint's DSpark drafter proposes at once, if it has one."""
        return self.config.count("dspark_block_size")

    @property
    def has_mtp(self) -> bool:
        """Whether it has layers for multi-token prediction. DSpark's are counted as such too."""
        names = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"
        return bool(self.config.count(*names))

    def has_16_bit_shared_expert(self) -> bool:
        """Return whether any layer keeps its shared expert in 16 bits. Raises CheckpointError."""
        return self.dense.bits == 16 or self.leaves_in_16_bits("shared_experts", "shared_expert")

    def leaves_in_16_bits(self, *modules: str) -> bool:
        """Return whether the config leaves this part of any MoE block unquantized."""
        count = min(self.config.count("num_hidden_layers") or 0, _MOST_LAYERS)
        ends = [
            f"{block}.{module}.{matrix}"
            for block in ("mlp", "ffn", "block_sparse_moe")
            for module in modules
            for matrix in ("down_proj", "w2")
        ]
        indices = range(self.config.count("first_k_dense_replace") or 0, count)
        spellings = (tuple(f"{r}.{n}.{end}" for r in _ROOTS for end in ends) for n in indices)
        return leaves_any(self.quantization, spellings)

    def with_formats(self, dense: WeightFormat, experts: WeightFormat) -> "Model":
        return self._replace(
            dense=dense, experts=self.experts and self.experts._replace(format=experts)
        )


def describe(config: Mapping[str, Any], modelopt: Mapping[str, Any] | None = None) -> Model:
    """Read a config. `modelopt` is hf_quant_config.json, where older exports state their format."""
    top = Fields(config)
    outer = top.section("thinker_config") + top
    fields = outer.section("text_config", "llm_config", "language_config") + outer
    model_type, architectures = fields.text("model_type"), (top + fields).texts("architectures")
    if not (model_type or architectures):
        raise CheckpointError("it has neither model_type nor architectures, so is no model config")
    quantization = (top + fields).section("quantization_config", "compression_config")
    quantization += Fields(modelopt or {})
    producer, dense, expert_format, other_dense = formats_of(fields, quantization)
    experts = _experts(fields, expert_format)
    return Model(
        architecture=architectures[0] if architectures else model_type or "",
        model_type=model_type or "",
        dtype=fields.text("dtype", "torch_dtype") or "bfloat16",
        producer=producer,
        hidden=fields.count("hidden_size"),
        dense=dense,
        mlp_widths=_mlp_widths(fields, experts),
        experts=experts,
        has_indexer=fields.get("index_topk") is not None,
        config=fields,
        quantization=quantization,
        other_dense=other_dense,
        outer_type=top.text("model_type") or "",
    )


def _experts(fields: Fields, format: WeightFormat) -> Experts | None:
    number = fields.count("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
    if number is None:
        return None
    top_k = fields.count(
        "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts",
        "moe_top_k", "moe_topk", "moe_k",
    )  # fmt: skip
    inner = fields.count("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    if not (top_k and inner and fields.count("hidden_size")):
        raise CheckpointError(
            f"it has {number} experts, but lacks hidden_size, moe_intermediate_size or "
            "num_experts_per_tok"
        )
    activation = fields.text("mlp_hidden_act", "hidden_act", "hidden_activation") or "silu"
    return Experts(format, number, top_k, inner, activation)


def _mlp_widths(fields: Fields, experts: Experts | None) -> tuple[int, ...]:
    widths = [fields.count("shared_expert_intermediate_size")]
    if experts is None or fields.count("first_k_dense_replace"):
        widths.append(fields.count("intermediate_size"))
    if experts and (shared := fields.count("n_shared_experts")):
        widths.append(shared * experts.inner)
    return tuple(sorted({width for width in widths if width}))


def share(size: int, ranks: int, what: str) -> int:
    """Return one rank's part of a size. Raises CheckpointError unless all parts are equal."""
    if size % ranks:
        raise CheckpointError(f"{what} is {size}, which {ranks} ranks cannot share evenly")
    return size // ranks
