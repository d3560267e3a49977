"""Turns what stopped a dry run into a trap: the engine's own words, and what to do about them."""

import math
import re

from sm12x_plugin.checkpoint.files import CONFIG, Checkpoint
from sm12x_plugin.core.capability import is_spark
from sm12x_plugin.doctor.dry_run.outcome import UNQUANTIZED, Machine, Outcome, Step
from sm12x_plugin.doctor.trap import Severity, Trap
from sm12x_plugin.policy.memory import GIB, SMALLEST_RESERVE, UNIFIED_SHARE, context_bytes

_PUBLISHED = f"Use the {CONFIG} that was published with the weights."
# By a pattern in the engine's message: the trap's name, and its remedy. The first that fits counts.
_REMEDIES = {
    r"^sm12x: ": ("refused-by-a-gate", "Do as that says."),
    r"^argument |^unrecognized arg|^ambiguous option|arguments are required": (
        "bad-flag",
        "Mend the flag. The engine's --help lists what this release takes.",
    ),
    r"divisible|divide|not a multiple|evenly|% \S*(tp|world)_size": (
        "uneven-shards",
        "Use another number of ranks. Without --tp, doctor looks for one.",
    ),
    r"(?i)unknown quantization|quant_algo|quantization method|only supports?:? .*quant": (
        "unknown-format",
        "Use a checkpoint in a format that the engine loads, such as FP8 or NVFP4.",
    ),
    r"takes too long to match": ("bad-config", f"Mend it in {CONFIG}."),
    r"activation.scheme": (
        "bad-config",
        'FP8 in blocks needs "activation_scheme": "dynamic" in quantization_config.',
    ),
    r"no attribute '(bf|fp?)(16|32)'": (
        "bad-config",
        f'In {CONFIG}, spell the dtype as torch does, such as "bfloat16".',
    ),
    r"model type|architectures? .*not supported|has no SGlang impl": (
        "unknown-model",
        f"Check {CONFIG}, or upgrade the engine.",
    ),
    r"Config\w*(' object has no attribute|.*missing)": ("bad-config", _PUBLISHED),
}
_BY_STEP = {
    Step.LOAD: (
        "tensor-mismatch",
        "The files do not hold what the command builds. Check the drafter and the quantization.",
    ),
    Step.CONFIG: (
        "start-refused",
        "Mend or leave out the flag, or the config's field, that it names.",
    ),
}
_OTHERWISE = "start-refused", "Leave out any flag that it names, or try the other engine."


def trap_of(title: str, outcome: Outcome, machine: Machine, checkpoint: Checkpoint | None) -> Trap:
    """Describe the outcome's failure. `title` is the engine's."""
    assert outcome.failure is not None
    step, message, is_refusal = outcome.failure
    if not is_refusal:
        problem = f"The dry run broke while {title} {step}: {message}"
        remedy = "That says nothing of a real start. Try one, and please report this."
        return Trap("dry-run-failed", problem, remedy, Severity.UNKNOWN)
    problem = f"{title} stops: {message}"
    if "trust_remote_code" in message or "--trust-remote-code" in message:
        remedy = "If you trust the code's publisher, run doctor again with --trust-remote-code."
        return Trap("needs-remote-code", problem, remedy, Severity.FATAL)
    if step is Step.MEMORY and re.search("(?i)memory|KV|pool", message):
        return Trap("does-not-fit", problem, _more_cards(outcome, machine), Severity.FATAL)
    file = checkpoint and checkpoint.file
    if file and not file.read_bytes().isascii() and re.search("JSON|BOM|codec", message):
        remedy = f"Save {CONFIG} as UTF-8, without a byte order mark."
        return Trap("bad-config", problem, remedy, Severity.FATAL)
    known = (found for pattern, found in _REMEDIES.items() if re.search(pattern, message))
    name, remedy = (
        _BY_STEP[step] if step is Step.LOAD else next(known, _BY_STEP.get(step, _OTHERWISE))
    )
    return Trap(name, problem, remedy, Severity.FATAL)


def cards_needed(outcome: Outcome, machine: Machine) -> int:
    """Return how many cards the weights would fill, if each rank had an equal share of them."""
    if not (outcome.memory and outcome.settings):
        return 1
    held, room = outcome.memory.weight_bytes, float(machine.card.memory_bytes)
    if is_spark(machine.card.capability):
        held, room = held + outcome.memory.host, room * UNIFIED_SHARE
    ranks = outcome.settings.tp_size * outcome.settings.pp_size
    return math.ceil(held * ranks / (room - SMALLEST_RESERVE - context_bytes(ranks)))


def _more_cards(outcome: Outcome, machine: Machine) -> str:
    remedy = "Use more cards, or a smaller checkpoint."
    needed = cards_needed(outcome, machine)
    if outcome.settings and needed > outcome.settings.world_size:
        remedy = f"The weights alone need about {needed} such cards. {remedy}"
    if outcome.memory and outcome.memory.cache is not None:
        reserve = SMALLEST_RESERVE // GIB
        remedy += f" Doctor took {reserve} GiB for activations, and smaller batches may need less."
    if outcome.memory and outcome.memory.host > GIB and is_spark(machine.card.capability):
        host = outcome.memory.host / GIB
        remedy += f" A Spark's memory also has to hold the {host:.0f} GiB that a rank offloads."
    return remedy


def misread_format(title: str, outcome: Outcome, checkpoint: Checkpoint | None) -> Trap | None:
    """Return a trap if the engine built 16-bit experts where the config has quantized ones."""
    built = {layer.format for layer in outcome.layers if layer.kind == "moe"}
    model = checkpoint and checkpoint.model
    if not (model and model.experts and model.experts.format.bits < 16 and built == {UNQUANTIZED}):
        return None
    if outcome.has_checked_tensors or model.leaves_in_16_bits("experts.0"):
        return None
    return Trap(
        "tensor-mismatch",
        f"The experts are in {model.experts.format}, and {title} builds them in 16 bits.",
        "The config's targets miss the engine's names for them. Try the other engine.",
        Severity.FATAL,
    )
