"""One rank's layers of a model."""

import math
from collections.abc import Iterator

from sm12x_plugin.checkpoint.fields import CheckpointError, Fields
from sm12x_plugin.checkpoint.model import Experts, Model
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.core.layers import (
    MAX_LINEAR_WIDTH,
    MHC_STREAMS,
    Activation,
    LinearSpec,
    MhcSpec,
    MoeSpec,
)

# The MoE op's names for them. "swigluoai" has an alpha and a limit.
_ACTIVATIONS = {"swish": "silu", "swigluoai": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def splits_block(width: int, ranks: int, format: WeightFormat) -> bool:
    """Whether a rank's share of an MLP's inner width ends inside a block that can be refined."""
    if format.block is None or format.microscaled:
        return False
    rows, columns = format.block
    return bool(width % (ranks * rows) or (ranks > 1 and width % (ranks * columns)))


def experts_spec(model: Model, experts: Experts, tp: int, ep: int = 1) -> MoeSpec:
    """`tp` ranks share each expert. Its blocks are the largest that tile a share."""
    format, hidden, inner = experts.format, model.hidden or 0, experts.inner // tp
    if format.block and splits_block(experts.inner, tp, format):
        side = math.gcd(*format.block, inner, hidden)
        format = format._replace(block=(side, side))
    return MoeSpec(
        -(-experts.number // ep),
        experts.top_k,
        hidden,
        inner,
        format,
        global_experts=experts.number if ep > 1 else None,
        activation=Activation(_ACTIVATIONS.get(experts.activation, experts.activation)),
        has_bias=model.model_type == "gpt_oss",
    )


def with_shared_expert(model: Model, spec: MoeSpec) -> MoeSpec | None:
    """The layer of an engine that serves the shared expert as one more routed one."""
    experts = model.experts
    if experts and experts.inner in model.mlp_widths and experts.format == model.dense:
        return spec._replace(experts=spec.experts + 1, top_k=spec.top_k + 1)
    return None


def mhc_spec(model: Model) -> MhcSpec | None:
    """Its hyper-connections, if the plugin's kernels take them."""
    if not (model.is_v4 and model.hidden and model.config.count("hc_mult") == MHC_STREAMS):
        return None
    spec = MhcSpec(model.hidden, delayed=model.is_v41)
    return None if spec.why_unsupported() else spec


def dense_specs(model: Model, ranks: int) -> dict[LinearSpec, str]:
    """Each with its role. Raises CheckpointError."""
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
    """Each projection's role, N, K and groups, merged and sharded as both engines do it."""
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


def share(size: int, ranks: int, what: str) -> int:
    if size % ranks:
        raise CheckpointError(f"{what} is {size}, which {ranks} ranks cannot share evenly")
    return size // ranks
