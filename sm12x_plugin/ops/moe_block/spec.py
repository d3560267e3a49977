"""Describes a MoE block, and finds it in a model's config."""

from collections.abc import Iterator
from typing import NamedTuple

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.formats import FP8_BLOCK, MXFP4, MXFP8, NVFP4, WeightFormat
from sm12x_plugin.core.spec import Case
from sm12x_plugin.ops.moe.spec import MOST_GROUPED_TOKENS, Activation, MoeSpec

SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")
# A program holds all of a token's scores.
MAX_SCORES = 2048
MAX_GROUPS, MAX_TOP_K = 64, 32


class RouterSpec(NamedTuple):
    """How a router turns a token's logits into its experts and their weights."""

    scoring: str = "sigmoid"
    # Whether the weights are divided by their sum. They are then multiplied by `scale`.
    renormalize: bool = True
    scale: float = 1.0
    # Whether experts are chosen by score plus a bias. Their weights are still the scores.
    has_bias: bool = True
    # The experts lie in this many groups, and only those in the best `top_groups` are chosen.
    groups: int = 1
    top_groups: int = 1
    # In a hash layer, the rows of the table that lists each token id's experts.
    table_rows: int = 0
    # The token ids that stand for parts of an image. A bias of their own chooses their experts.
    image_tokens: range = range(0)
    # Whether the logits are rounded to bfloat16.
    rounds_logits: bool = False

    @property
    def needs_token_ids(self) -> bool:
        return bool(self.table_rows or self.image_tokens)


class MoeBlockSpec(NamedTuple):
    """One rank's share of a MoE block."""

    experts: MoeSpec
    router: RouterSpec
    # The shared expert, as a layer of one expert.
    shared: MoeSpec

    def __str__(self) -> str:
        _, _, hidden, inner, format, *_ = self.experts
        return f"MoE block ({format.title}, E={self.scores}, H={hidden}, I={inner})"

    @property
    def op(self) -> str:
        return "moe_block"

    @property
    def key(self) -> str:
        return f"{self.experts.key.replace('moe', self.op, 1)} shared={self.shared.inner}"

    @property
    def format(self) -> WeightFormat:
        return self.experts.format

    @property
    def max_tokens(self) -> int:
        return MOST_GROUPED_TOKENS

    @property
    def scores(self) -> int:
        """The experts that the router chooses from, on all ranks."""
        return self.experts.global_experts or self.experts.experts

    @classmethod
    def from_model(cls, model: Model, ranks: int) -> Iterator[tuple["MoeBlockSpec", str]]:
        """Yield the block of a model that has DeepSeek's kind of router and a shared expert."""
        config = model.config
        scoring, shared_count = config.text("scoring_func"), config.count("n_shared_experts")
        if not (scoring and shared_count) or model.dtype != "bfloat16":
            return
        router = RouterSpec(
            scoring,
            renormalize=bool(config.get("norm_topk_prob")),
            scale=config.number("routed_scaling_factor") or 1.0,
            has_bias=config.text("topk_method") == "noaux_tc",
            groups=config.count("n_group") or 1,
            top_groups=config.count("topk_group") or 1,
        )
        for experts, _ in MoeSpec.from_model(model, ranks):
            format = MXFP8 if model.is_v41 else model.dense
            shared = experts._replace(experts=1, top_k=1, inner=shared_count * experts.inner)
            if not (spec := cls(experts, router, shared._replace(format=format))).why_unsupported():
                yield spec, "MoE block"

    @classmethod
    def examples(cls, full_size: bool) -> dict[str, Case]:
        count, hidden, inner = (256, 4096, 1024) if full_size else (8, 128, 32)
        v4 = MoeSpec(count, 6 if full_size else 2, hidden, inner, MXFP4)
        v4 = v4._replace(activation=Activation(limit=10.0))
        shared, router = v4._replace(experts=1, top_k=1), RouterSpec("sqrtsoftplus", scale=1.5)
        in_fp8, groups = shared._replace(format=FP8_BLOCK), RouterSpec(groups=4, top_groups=2)
        hashed = router._replace(table_rows=100, image_tokens=range(90, 95))
        cases = {
            "moe-block": cls(v4, router, in_fp8),
            "moe-block-hash": cls(v4._replace(format=NVFP4), hashed, shared._replace(format=MXFP8)),
            "moe-block-groups": cls(v4._replace(format=FP8_BLOCK), groups, in_fp8),
        }
        return {name: Case(spec) for name, spec in cases.items()}

    def why_unsupported(self) -> str | None:
        experts, router, shared = self
        if reason := experts.why_unsupported() or shared.why_unsupported():
            return reason
        if not experts.format.block:
            return f"the MoE block has no kernel for experts in {experts.format}"
        if shared.format.bits != 8 or not shared.format.block:
            return f"the MoE block has no kernel for a shared expert in {shared.format}"
        if router.scoring not in SCORINGS:
            return f"the MoE block has no kernel for {router.scoring} scores"
        for what, size, most in (
            ("expert count", self.scores, MAX_SCORES),
            ("top-k", experts.top_k, MAX_TOP_K),
            ("count of groups", router.groups, MAX_GROUPS),
        ):
            if size > most:
                return f"the {what} of {size} is over the MoE block's limit of {most}"
        members, rest = divmod(self.scores, router.groups)
        choices = members * min(router.groups, router.top_groups)
        if rest or choices < experts.top_k or (members < 2 and router.groups > 1):
            return f"{self.scores} experts do not fill {router.groups} groups to choose from"
        return None
