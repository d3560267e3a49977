"""What doctor can say where the engine is not installed: only that a checkpoint is too large."""

import re

from sm12x_plugin.checkpoint import files, headers
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.commands.base import flag_of
from sm12x_plugin.commands.serve import Command
from sm12x_plugin.doctor.machine import MOST_CARDS, Cards
from sm12x_plugin.doctor.trap import Severity, Trap
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.policy.memory import GIB

# Of a checkpoint's files. The rest may be a drafter that is not loaded.
_LOADED_SHARE = 0.9
# With these flags, the cards at hand need not hold the checkpoint as it is stored.
_BEYOND_US = re.compile("offload|quant|^-q$|^--config|override|nodes|executor|paged")


def read(
    command: Command | None, checkpoint: Checkpoint | None, tp_size: int | None
) -> tuple[Checkpoint | None, int | None]:
    """Return the checkpoint and the ranks, as far as a command states them in the usual way."""
    if command is None:
        return checkpoint, tp_size
    if any(_BEYOND_US.search(flag_of(word) or "") for word in command.arguments):
        return None, None
    return checkpoint or (files.find(command.model) if command.model else None), None


def judge(engine: Engine, checkpoint: Checkpoint | None, cards: Cards, ranks: int | None) -> Trap:
    """Compare the checkpoint with the memory of that many cards, or by default of all of them."""
    count = ranks or (MOST_CARDS if cards.are_unlimited else len(cards.each))
    memory = count * max((card.memory_bytes for card in cards.each), default=0)
    if checkpoint and memory and (size := _least_bytes(checkpoint)) > memory:
        problem = f"It takes at least {size / GIB:.0f} GiB, and the cards have {memory / GIB:.0f}."
        remedy = "Use more cards, or a smaller checkpoint."
        return Trap("does-not-fit", problem, remedy, Severity.FATAL)
    problem = f"{engine.title} is not installed, so it cannot be asked."
    return Trap("no-engine", problem, f"Run pip install {engine.package}", Severity.UNKNOWN)


def _least_bytes(checkpoint: Checkpoint) -> float:
    # Engram's tables stay in the host's memory.
    has_files = checkpoint.file and not checkpoint.model.config.get("engram_layer_ids")
    stored = has_files and headers.read(checkpoint.name, checkpoint.revision).total_bytes
    return _LOADED_SHARE * stored if stored else _experts_bytes(checkpoint.model)


def _experts_bytes(model: Model) -> float:
    """Count the experts of a model that has them in every layer but its first few, or return 0."""
    config, experts = model.config, model.experts
    is_regular = model.is_v4 or config.get("first_k_dense_replace") is not None
    if not (experts and is_regular and config.get("moe_layer_freq") in (None, 1)):
        return 0
    layers = (config.count("num_hidden_layers") or 0) - (config.count("first_k_dense_replace") or 0)
    weights = layers * experts.number * 3 * (model.hidden or 0) * experts.inner
    return weights * (experts.format.bytes_per_weight or 0)
