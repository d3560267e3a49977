"""What the plugin changes for a command, from its dry runs with the plugin and without."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.commands.base import flag_of
from sm12x_plugin.commands.serve import Command
from sm12x_plugin.core import settings
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.doctor.dry_run.outcome import UNQUANTIZED
from sm12x_plugin.doctor.plan import Plan
from sm12x_plugin.doctor.trap import Severity, Trap

NONE, UNKNOWN = "none: it fails to load", "not known"
# Flags and variables with which a user chooses kernels, or rules ours out.
_CHOOSING = re.compile(
    r"--(.*(moe|linear|gemm|all2all).*backend.*|kernel-config|enable-(lora|deterministic.*|symm-mem))"
    rf"|{settings.OPS}|VLLM_BATCH_INVARIANT|SGLANG_OPT_MOE_QUANT_ONCE"
)


class Row(NamedTuple):
    layer: str
    without_plugin: str
    with_plugin: str
    why: str


def rows(plan: Plan) -> list[Row]:
    """Return a row for each kind of layer, format and kernel, the largest in bytes first."""
    failure = plan.stock and plan.stock.failure
    stock = {layer.name: layer.kernel for layer in plan.stock.layers} if plan.stock else {}
    absent = NONE if failure and failure.is_refusal else UNKNOWN
    sizes = collections.Counter[tuple[str, str, str, str, str]]()
    for name, kind, format, kernel, size, why in plan.outcome.layers:
        sizes[kind, format, stock.get(name, absent), kernel, why] += size
    found = []
    for kind in dict.fromkeys(("moe", "dense", *(group[0] for group in sizes))):
        groups = [group for group, _ in sizes.most_common() if group[0] == kind]
        groups = [group for group in groups if group[1] != UNQUANTIZED] or groups[:1]
        found += [Row(f"{kind}, {g[1]}" if n else kind, *g[2:]) for n, g in enumerate(groups)]
    return found


def traps(plan: Plan, model: Model) -> Iterator[Trap]:
    """Yield what the plugin removes for a command that passes, or why it gives nothing."""
    title, found = plan.command.cli.engine.title, rows(plan)
    if (failure := plan.stock and plan.stock.failure) and failure.is_refusal:
        problem = f"Alone, {title} stops: {failure.message}"
        yield Trap("needs-the-plugin", problem, "With the plugin it starts.", Severity.REMOVED)
    formats = {"dense": model.dense, "moe": model.experts and model.experts.format}
    for row in found:
        format = formats.get(row.layer)
        if format and format.has_float_blocks and row[1:3] == ("DeepGEMM", NAME):
            yield Trap(
                "ue8m0-requantization",
                f"DeepGEMM rounds the {row.layer} layers' float32 scales to powers of two as they "
                "load, and requantizes the weights, which loses accuracy.",
                "--plugin sm12x avoids it.",
                Severity.REMOVED,
            )
    flags = list(_choices_in(plan.command))
    taken = [row.layer for row in found if row.with_plugin == NAME]
    what = "no experts and no dense layers" if taken else "nothing"
    if any(layer.startswith(("moe", "dense")) for layer in taken):
        is_left = model.experts and not any(layer.startswith("moe") for layer in taken)
        what, flags = "none of the experts", [flag for flag in flags if is_left and "moe" in flag]
    if flags and not (taken and all(flag.startswith(settings.OPS) for flag in flags)):
        problem = f"The plugin's kernels run {what}, because of {', '.join(flags)}."
        yield Trap("kernels-ruled-out", problem, "Without that, the faster kernel runs each layer.")


def _choices_in(command: Command) -> Iterator[str]:
    yield from (f"{name}={value}" for name, value in command.variables if _CHOOSING.fullmatch(name))
    words = command.arguments
    for word, after in zip(words, (*words[1:], "-"), strict=True):
        if _CHOOSING.fullmatch(flag_of(word) or ""):
            yield word if "=" in word or after.startswith("-") else f"{word} {after}"
