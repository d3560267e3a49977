"""One rank's layers of a model, of those that the plugin's kernels take."""

from collections.abc import Iterator
from typing import NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError, Fields
from sm12x_plugin.checkpoint.model import Experts, Model
from sm12x_plugin.checkpoint.quantization import Format, Scheme
from sm12x_plugin.core.layers import MAX_LINEAR_WIDTH
from sm12x_plugin.policy.deployment import Deployment

# As `moe/synthetic.py` and tuning files call them.
SCHEME_NAMES = {
    Format.FP8_BLOCK: "block",
    Format.FP8_CHANNEL: "channel",
    Format.FP8_TENSOR: "tensor",
    Format.FP8_STATIC: "static",
    Format.MXFP4: "mxfp4",
    Format.MXFP8: "mxfp8",
}


class MoeLayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    scheme: Scheme
    activation: str = "silu"
    limit: float | None = None
    role: str = "experts"

    @property
    def name(self) -> str:
        """Its key among a tuning file's peers, whose speed depends on the scheme."""
        sizes = f"E={self.experts} k={self.top_k} H={self.hidden} I={self.inner}"
        return f"moe {sizes} {SCHEME_NAMES[self.scheme.format]}"


class LinearLayer(NamedTuple):
    role: str
    n: int
    k: int
    scheme: Scheme
    groups: int = 1


ModelLayer = MoeLayer | LinearLayer


def layers_of(
    deployment: Deployment, fuses_shared_expert: bool = False
) -> tuple[list[ModelLayer], list[str]]:
    """The layers, and why the others are left out. Raises CheckpointError."""
    model, experts = deployment.model, deployment.model.experts
    layers: list[ModelLayer] = []
    moe_problem = experts and deployment.moe_problem(experts)
    if experts and not moe_problem:
        _share(experts.inner, deployment.ranks, "the experts' width")
        if experts.top_k > experts.number:
            raise CheckpointError(f"a token takes {experts.top_k} of its {experts.number} experts")
        activation = experts.op_activation or ""
        limit = model.config.number("swiglu_limit") if activation == "silu" else None
        for layer in moe_layers(deployment, experts, fuses_shared_expert):
            layers.append(layer._replace(activation=activation, limit=limit))
    if not (linear_problem := deployment.linear_problem()):
        dense = _dense(model, deployment.ranks)
        layers += {layer[1:]: layer for layer in dense}.values()
    return layers, [problem for problem in (moe_problem, linear_problem) if problem]


def moe_layers(deployment: Deployment, experts: Experts, fuses_shared: bool) -> list[MoeLayer]:
    """An engine that may serve a shared expert as one more routed one has two shapes."""
    model = deployment.model
    layer = MoeLayer(
        experts.number,
        experts.top_k,
        model.hidden or 0,
        experts.inner // deployment.ranks,
        experts.scheme._replace(block=deployment.expert_block(experts)),
    )
    if not (fuses_shared and experts.inner in model.mlp_widths and experts.scheme == model.dense):
        return [layer]
    role = "experts with the shared one"
    return [layer, layer._replace(experts=layer.experts + 1, top_k=layer.top_k + 1, role=role)]


def _dense(model: Model, ranks: int) -> Iterator[LinearLayer]:
    if (hidden := model.hidden) is None:
        raise CheckpointError("it lacks hidden_size")
    sizes = list(attention_sizes(model.config, hidden, ranks))
    for width in model.mlp_widths:
        share = _share(width, ranks, "an MLP's width")
        sizes += [("gate and up", 2 * share, hidden, 1), ("down", hidden, share, 1)]
    for role, n, k, groups in sizes:
        if not all(1 <= side <= MAX_LINEAR_WIDTH for side in (groups * n, k)):
            sides = f"{n} x {k}; expected sides from 1 to {MAX_LINEAR_WIDTH}"
            raise CheckpointError(f"its {role} layer is {sides}")
        yield LinearLayer(role, n, k, model.dense, groups)


def attention_sizes(config: Fields, hidden: int, ranks: int) -> Iterator[tuple[str, int, int, int]]:
    """Each projection's role, N, K and groups, merged and sharded as both engines do it."""
    if (all_heads := config.count("num_attention_heads")) is None:
        return
    heads = _share(all_heads, ranks, "the number of attention heads")
    q_rank, kv_rank = config.count("q_lora_rank"), config.count("kv_lora_rank")
    head = config.count("head_dim") or hidden // all_heads
    o_rank, o_groups = config.count("o_lora_rank"), config.count("o_groups")
    if q_rank and o_rank and o_groups:  # DeepSeek-V4.
        groups = _share(o_groups, ranks, "o_groups")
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


def _share(size: int, ranks: int, what: str) -> int:
    if size % ranks:
        raise CheckpointError(f"{what} is {size}, which {ranks} ranks cannot share evenly")
    return size // ranks
