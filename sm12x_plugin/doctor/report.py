"""The report, as the data that `--json` prints."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from sm12x_plugin import __version__, ops
from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.checkpoint.presets import PRESETS
from sm12x_plugin.commands.base import Cli, flag_of
from sm12x_plugin.commands.serve import CLIS, Command
from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import dotted, is_sm12x
from sm12x_plugin.core.packages import DISTRIBUTIONS
from sm12x_plugin.core.secrets import Secrets
from sm12x_plugin.core.tuning import Tuning
from sm12x_plugin.doctor import gains, online_fp8, traps, without_engine
from sm12x_plugin.doctor.asker import Asker
from sm12x_plugin.doctor.dry_run.outcome import MODULE_OPS, Memory
from sm12x_plugin.doctor.machine import Cards, Software, find_tuning
from sm12x_plugin.doctor.plan import Plan, Planner
from sm12x_plugin.doctor.trap import VERDICTS, Severity, Trap, verdict_of
from sm12x_plugin.engines.hooks import Feature, features_of
from sm12x_plugin.policy import timings

Report = dict[str, Any]

# Rises only if a key goes or changes its meaning.
SCHEMA_VERSION = 2


class Question(NamedTuple):
    cards: Cards
    # Either a model, for which doctor writes a command, or the user's own command, or neither.
    checkpoint: Checkpoint | None = None
    command: Command | None = None
    # None leaves the number of ranks to doctor.
    tp_size: int | None = None
    trusts_code: bool = False
    # Read the source even of a tested release, in case it was edited.
    rereads: bool = False


class Answer(NamedTuple):
    traps: list[Trap]
    checkpoint: Checkpoint | None = None
    # None if the engine was not asked.
    plan: Plan | None = None


def build(question: Question, software: Software) -> Report:
    """Ask the engines that are installed, or cover both if neither is. Raises CheckpointError."""
    cards, command = question.cards, question.command
    installed = [cli for cli in CLIS if cli.engine.package in software.versions]
    clis = [command.cli] if command else installed or CLIS
    answers = {cli: _answer(cli, question, software) for cli in clis}
    first = next(iter(answers.values()))
    checkpoint, read = first.checkpoint, first.plan and first.plan.outcome.settings
    shared = [*traps.of_machine(cards, software)]
    shared += traps.of_checkpoint(checkpoint) if checkpoint else ()
    tunings = (find_tuning(card) for card in {c.capability: c for c in cards.each}.values())
    nvcc = software.nvcc or software.deep_gemm_nvcc
    return {
        "schema_version": SCHEMA_VERSION,
        "cards": [
            {"name": card.name, "capability": dotted(card.capability)}
            | {"memory_bytes": card.memory_bytes or None}
            for card in cards.each
        ],
        "versions": {"sm12x-plugin": __version__}
        | {name: software.versions.get(name) for name in DISTRIBUTIONS}
        | {"nvcc": nvcc and dotted(nvcc)}
        | ({"nvcc from pip": dotted(software.pip_nvcc)} if software.pip_nvcc else {}),
        "model": checkpoint and _model(checkpoint, read.tp_size if read else question.tp_size),
        "tuning": [_tuning(tuning, software) for tuning in tunings if tuning.path],
        "traps": _traps(shared, question),
        "engines": {
            cli.engine.package: _engine(cli, question, answer, software, shared)
            for cli, answer in answers.items()
        },
    }


def has_obstacle(report: Report) -> bool:
    parts = report, *report["engines"].values()
    return any(trap["severity"] in VERDICTS for part in parts for trap in part["traps"])


def _answer(cli: Cli, question: Question, software: Software) -> Answer:
    cards, checkpoint, command = question.cards, question.checkpoint, question.command
    found = list(traps.of_installation(cli, software))
    # Elsewhere, as after --served-model-name, a preset's name is only a name.
    if command and (preset := files.preset_of(name := command.model or "")):
        named = (preset.name if word == name else word for word in command.arguments)
        command, checkpoint = command._replace(arguments=tuple(named)), files.of_preset(preset)
    if not ((checkpoint or command) and cards.each) or _is_another_config(checkpoint):
        return Answer(found, checkpoint)
    if cli.engine.package not in software.versions:
        checkpoint, ranks = without_engine.read(command, checkpoint, question.tp_size)
        return Answer(
            [*found, without_engine.judge(cli.engine, checkpoint, cards, ranks)], checkpoint
        )
    start = _with_variables(command or _bare_command(cli, question), is_users=bool(command))
    is_preset = checkpoint and checkpoint.file is None
    presets = (p for p in PRESETS.values() if checkpoint and p.name == checkpoint.name)
    asker = Asker(start, cards.to_fake(), next(presets) if is_preset else None)
    with contextlib.closing(asker):
        planner = Planner(asker, cards, checkpoint)
        plan = (
            planner.for_a_command(start)
            if command
            else planner.for_a_model(start, question.tp_size)
        )
    found += plan.traps
    if plan.stock and planner.checkpoint and (read := plan.outcome.settings):
        model = planner.checkpoint.model
        found += [*gains.traps(plan, model), *traps.of_memory(plan.outcome, cards)]
        found += [*traps.of_links(read, cards), *traps.of_toolkit(model, cards, software)]
        may_offer = online_fp8.FLAG not in map(flag_of, plan.command.arguments)
        if may_offer and cli.engine.package == "vllm" and is_sm12x(cards.each[0].capability):
            found += online_fp8.offer(plan.outcome.layers)
    return Answer(found, planner.checkpoint, plan)


def _is_another_config(checkpoint: Checkpoint | None) -> bool:
    return bool(checkpoint and checkpoint.file and checkpoint.file.name != files.CONFIG)


def _bare_command(cli: Cli, question: Question) -> Command:
    assert question.checkpoint is not None
    name, revision = question.checkpoint.name, question.checkpoint.revision
    words = *cli.SERVE[2:], name, *(("--revision", revision) if revision else ())
    return Command(cli, cli.SERVE[:2], words).plus(*["--trust-remote-code"] * question.trusts_code)


def _with_variables(command: Command, is_users: bool) -> Command:
    """Put the shell's variables that bear on the verdict in front, so that they go with it."""
    cli = command.cli
    others = "" if is_users else f"|CUDA_VISIBLE_DEVICES|{cli.engine.package.upper()}_.*"
    bearing = re.compile("|".join(settings.VARIABLES) + others)
    variables = {
        n: value for n, value in sorted(os.environ.items()) if value and bearing.fullmatch(n)
    }
    variables |= command.variables
    if not cli.allows_plugin(allowed := os.environ.get(cli.ALLOW_LIST, "sm12x")):
        listed = filter(None, map(str.strip, allowed.split(",")))
        variables[cli.ALLOW_LIST] = ",".join(dict.fromkeys([*listed, "sm12x"]))
    return command._replace(variables=tuple(variables.items()))


def _model(checkpoint: Checkpoint, ranks: int | None) -> Report:
    model, experts = checkpoint.model, checkpoint.model.experts
    return {
        "name": checkpoint.name,
        "architecture": model.architecture,
        "dtype": model.dtype,
        "tensor_parallel_size": ranks,
        "dense": {"format": str(model.dense)},
        "moe": experts
        and {
            "format": str(experts.format),
            "experts": experts.number,
            "top_k": experts.top_k,
            "hidden_size": model.hidden,
            "intermediate_size": experts.inner,
        },
        "other_layers": [
            {"op": spec.op, "role": role, "shape": spec.key}
            for spec, role in ops.layers_of(model, ranks or 1, but=MODULE_OPS)
        ],
    }


_COLUMNS = "layer", "tokens", "plugin_microseconds", "engine_microseconds", "runs_on"


def _tuning(tuning: Tuning, software: Software) -> Report:
    return {
        "file": str(tuning.path),
        "shapes": list(tuning.plans),
        "timings": [
            msgspec.to_builtins(t)
            | {"due": software.versions.get(t.engine, t.release) != t.release}
            for t in tuning.timings
        ],
        "kernels": [
            dict(zip(_COLUMNS, row, strict=True)) for t in tuning.timings for row in timings.rows(t)
        ],
        "faults": msgspec.to_builtins(list(tuning.faults)),
        "failed_races": msgspec.to_builtins(list(tuning.failed_races)),
    }


def _engine(
    cli: Cli,
    question: Question,
    answer: Answer,
    software: Software,
    shared: Sequence[Trap],
) -> Report:
    package, plan = cli.engine.package, answer.plan
    is_asked, installed = question.checkpoint or question.command, package in software.versions
    verdict = verdict_of([*shared, *answer.traps]) if is_asked else None
    has_passed = plan and plan.stock and verdict != VERDICTS[Severity.FATAL]
    commands = plan.command.lines() if plan and has_passed else []
    listed = features_of(cli.engine)
    features = {f: f.why_off(question.rereads) for f in listed if installed and f.hooks}
    capability = question.cards.each and dotted(question.cards.each[0].capability)
    hide = _secrets(question).scrub
    return {
        "name": cli.engine.title,
        "installed": installed,
        "verdict": verdict,
        "command": commands[0] if commands else None,
        "commands": commands,
        "traps": _traps(answer.traps, question),
        "layers": [
            {"capability": capability, **row._asdict()}
            for row in (gains.rows(plan) if plan else ())
        ],
        "memory": _memory(plan.outcome.memory) if plan and plan.outcome.memory else None,
        "tensors_checked": bool(plan and plan.outcome.has_checked_tensors),
        "settings": [
            {"variable": name, "value": hide(value), "why": _why_set(name, plan)}
            for name, value in (plan.outcome.variables if plan else {}).items()
            if plan and name.startswith((f"{package.upper()}_", "CUDA_HOME", "MAX_JOBS"))
        ],
        "features": [
            {"name": feature.name, "on": why_off is None, "why_off": why_off}
            for feature, why_off in features.items()
        ],
        "hooks": [hook for pair in features.items() for hook in _hooks(*pair)],
    }


def _why_set(variable: str, plan: Plan) -> str:
    return next((line for line in plan.outcome.log if variable in line), "the engine sets it")


def _memory(memory: Memory) -> Report:
    return {
        "weight_bytes": memory.weight_bytes,
        "weights": [
            {"part": part, "format": format, "bytes": size}
            for (part, format), size in memory.weights.items()
        ],
        "draft_bytes": memory.draft,
        "host_bytes": memory.host,
        "cache_bytes": memory.cache,
        "cache_tokens": memory.cache_tokens,
        "context_length": memory.context_length,
    }


def _hooks(feature: Feature, why_off: str | None) -> Iterator[Report]:
    for hook in feature.hooks:
        state, problem = "moved" if why_off else "active", why_off
        if not hook.still_needed():
            state, problem = "retired", None
        yield {"target": hook.target, "state": state, "reason": hook.reason, "problem": problem}


def _secrets(question: Question) -> Secrets:
    found = Secrets()
    found.note_environment()
    if question.command:
        found.hide_flags(question.command.arguments)
        found.hide_variables(dict(question.command.variables))
    return found


def _traps(found: Iterable[Trap], question: Question) -> list[Report]:
    """List the gravest first. An engine's message may quote the command, secrets and all."""
    order, hide = list(Severity), _secrets(question).scrub
    listed = sorted(dict.fromkeys(found), key=lambda trap: order.index(trap.severity))
    return [trap._replace(problem=hide(trap.problem))._asdict() for trap in listed]
