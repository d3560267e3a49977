"""Whether a model's heads, layers and experts divide among the ranks."""

from collections.abc import Iterator
from types import ModuleType

from sm12x_plugin.checkpoint.layers import splits_block
from sm12x_plugin.core.formats import BLOCK_SIZES, WeightFormat
from sm12x_plugin.policy.deployment import NONE, Deployment, Severity, Trap

_WHOLE = {
    "num_attention_heads": "attention heads",
    "o_groups": "groups of attention outputs",
    "linear_num_key_heads": "linear attention key heads",
    "linear_num_value_heads": "linear attention value heads",
}


def check(engine: ModuleType, deployment: Deployment) -> Iterator[Trap]:
    """The remedy of a CHANGE is expert parallelism. That of a FATAL, if empty, is another size."""
    model, ranks = deployment.model, deployment.ranks
    counts = {what: model.config.count(key) or 0 for key, what in _WHOLE.items()}
    kv_heads = model.config.count("num_key_value_heads")
    if kv_heads and ranks % kv_heads and not model.config.count("kv_lora_rank"):
        counts["key-value heads"] = kv_heads  # Fewer than the ranks are copied.
    if uneven := [f"{count} {what}" for what, count in counts.items() if count % ranks]:
        problem = f"Its {' and '.join(uneven)} do not divide among {ranks} ranks."
        yield Trap("uneven-heads", problem, "", Severity.FATAL)
    for width in model.mlp_widths:
        if not _fits(width, ranks, model.dense):
            yield _split("A dense MLP's", width, ranks, model.dense, ".", "", Severity.FATAL)
    yield from _experts(engine, deployment)


def _experts(engine: ModuleType, deployment: Deployment) -> Iterator[Trap]:
    if (experts := deployment.model.experts) is None:
        return
    groups, ranks = deployment.launch.expert_groups, deployment.ranks
    flags = " ".join(engine.COMMAND.expert_parallel_flags(deployment.launch))
    can_deal = groups < ranks and experts.number % ranks == 0
    split = "The experts'", experts.inner, ranks // groups, experts.format
    if experts.number % groups:
        problem = f"Its {experts.number} experts do not divide among {groups} ranks."
        yield Trap("uneven-experts", problem, "", Severity.FATAL)
    elif not _fits(*split[1:]):
        side = (deployment.experts_spec(experts).format.block or (0,))[0]
        is_refined = side in BLOCK_SIZES and experts.inner % (ranks // groups) == 0
        if is_refined and engine.refines_blocks(deployment):
            remedy = f"Try {flags}, which keeps each expert whole."
            yield _split(
                *split, f", so they run on slower blocks of {side}.", remedy, Severity.ADVICE
            )
        elif can_deal:
            yield _split(*split, ".", f"Pass {flags}.", Severity.CHANGE)
        else:
            outcome = f", nor do the {experts.number} experts themselves."
            yield _split(*split, outcome, "", Severity.FATAL)
    elif (pick := engine.picks(deployment)[0]).with_plugin == NONE:
        problem = f"{engine.NAME} cannot serve experts in {experts.format} here: {pick.why}."
        whole = deployment.launched(expert_groups=ranks)
        if can_deal and engine.picks(whole)[0].with_plugin != NONE:
            yield Trap("no-moe-kernel", problem, f"Pass {flags}.", Severity.CHANGE)
        else:
            remedy = "Use the other engine, or a checkpoint in another format."
            yield Trap("no-moe-kernel", problem, remedy, Severity.FATAL)


def _fits(width: int, ranks: int, format: WeightFormat) -> bool:
    group = (format.group or 1) if format.microscaled else 1
    return ranks == 1 or not (width % (ranks * group) or splits_block(width, ranks, format))


def _split(
    whose: str,
    width: int,
    ranks: int,
    format: WeightFormat,
    outcome: str,
    remedy: str,
    severity: Severity,
) -> Trap:
    name = "split-scale-block" if format.name == "block" else "uneven-shards"
    shards = f"{ranks} shards" + " of whole scale blocks" * bool(format.block)
    return Trap(
        name, f"{whose} width of {width} does not divide into {shards}{outcome}", remedy, severity
    )
