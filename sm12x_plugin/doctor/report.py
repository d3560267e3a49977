"""The report, as the data that `--json` prints."""

import os
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from sm12x_plugin import __version__
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.checkpoint.weights import with_dense_as_stored
from sm12x_plugin.core import secrets, settings
from sm12x_plugin.core.capability import dotted
from sm12x_plugin.core.settings import Options
from sm12x_plugin.core.tuning import LEAST_GAIN, Tuning
from sm12x_plugin.doctor import traps
from sm12x_plugin.doctor.machine import Cards, find_tuning
from sm12x_plugin.doctor.plan import Plan, smallest_of, smallest_size
from sm12x_plugin.engines.contract import DISTRIBUTIONS
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.sglang import forecast as sglang
from sm12x_plugin.engines.vllm import forecast as vllm
from sm12x_plugin.policy import findings
from sm12x_plugin.policy.deployment import Deployment, Launch, Severity, Software, Trap

Report = dict[str, Any]

# Rises only if a key goes or changes its meaning.
SCHEMA_VERSION = 1
ENGINES = (vllm, sglang)
STARTS, STARTS_WITH_CHANGES, CANNOT_START = "starts", "starts with changes", "cannot start"


class Question(NamedTuple):
    checkpoint: Checkpoint | None
    cards: Cards
    # None leaves the number of ranks to doctor.
    launch: Launch | None = None
    # That of the user's own command, if `launch` came from one.
    engine: ModuleType | None = None


def build(question: Question, software: Software, options: Options) -> Report:
    """Covers the engines that are installed, or both if neither is. Raises CheckpointError."""
    checkpoint, cards, launch = question.checkpoint, question.cards, question.launch or Launch()
    installed = [engine for engine in ENGINES if engine.PACKAGE in software.versions]
    engines = [question.engine] if question.engine else installed or list(ENGINES)
    # The smallest of each capability, in the order of the cards.
    kinds = dict.fromkeys(card.capability for card in cards.each) | {
        card.capability: card for card in sorted(cards.each, key=lambda card: -card.memory_bytes)
    }
    tunings = {card: find_tuning(card) for card in kinds.values() if card}
    shared, deployments = list(traps.of_machine(cards, software)), []
    if checkpoint:
        shared += traps.of_checkpoint(checkpoint)
        checkpoint = checkpoint._replace(model=with_dense_as_stored(checkpoint.model))
        deployments = [
            Deployment(checkpoint, launch, card, software, options, tuning)
            for card, tuning in tunings.items()
        ]
    if deployments and question.launch is None:
        launch = Launch(smallest_size(engines, smallest_of(deployments), cards))
        deployments = [deployment.launched(ranks=launch.ranks) for deployment in deployments]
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
        "model": checkpoint and _model(checkpoint, launch.ranks),
        "tuning": [_tuning(tuning, software) for tuning in tunings.values() if tuning.path],
        "traps": _traps(shared),
        "engines": {
            engine.PACKAGE: _engine(engine, question, deployments, software, shared)
            for engine in engines
        },
    }


def has_obstacle(report: Report) -> bool:
    parts = report, *report["engines"].values()
    severities = {trap["severity"] for part in parts for trap in part["traps"]}
    return bool(severities & {Severity.FATAL, Severity.CHANGE})


def _model(checkpoint: Checkpoint, ranks: int) -> Report:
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
    }


_COLUMNS = "layer", "tokens", "plugin_microseconds", "engine_microseconds", "runs_on"


def _tuning(tuning: Tuning, software: Software) -> Report:
    return {
        "file": str(tuning.path),
        "shapes": list(tuning.plans),
        "timings": [
            t._asdict() | {"due": software.versions.get(t.engine, t.release) != t.release}
            for t in tuning.timings
        ],
        "kernels": [
            dict(zip(_COLUMNS, row, strict=True))
            for t in tuning.timings
            for row in findings.rows(t)
        ],
        "faults": [fault._asdict() for fault in tuning.faults],
        "faster_peers": {
            t.format_1_key: {"kernel": t.kernel, "speedup": t.speedup}
            for t in tuning.timings
            if t.speedup > LEAST_GAIN or not t.tokens
        },
    }


def _engine(
    engine: ModuleType,
    question: Question,
    deployments: Sequence[Deployment],
    software: Software,
    shared: Sequence[Trap],
) -> Report:
    installed, is_users = engine.PACKAGE in software.versions, question.engine is not None
    found = list(traps.of_installation(engine, software))
    if is_users and not installed and question.cards.are_here:
        remedy = f"Run pip install {engine.PACKAGE}"
        found.append(Trap("no-engine", f"{engine.NAME} is not installed.", remedy, Severity.CHANGE))
    plan = Plan(engine, deployments, question.cards, is_users) if deployments else None
    if plan:
        deployments, found = plan.deployments, found + plan.traps
    verdict = _verdict([*shared, *found]) if question.checkpoint else None
    commands = list(_commands(engine, plan)) if plan and verdict != CANNOT_START else []
    features = {
        feature: feature.why_off(software.rereads)
        for feature in engine.FEATURES
        if installed and feature.hooks
    }
    return {
        "name": engine.NAME,
        "installed": installed,
        "verdict": verdict,
        "command": commands[0] if commands else None,
        "commands": commands,
        "traps": _traps(found),
        "layers": [
            {"capability": dotted(deployment.capability), **pick._asdict()}
            for deployment in deployments
            for pick in engine.picks(deployment)
        ],
        "memory": _memory(plan) if plan else None,
        # An engine resolves these once, by its first card.
        "settings": [s._asdict() for first in deployments[:1] for s in engine.settings(first)],
        "features": [
            {"name": feature.name, "on": why_off is None, "why_off": why_off}
            for feature, why_off in features.items()
        ],
        "hooks": [hook for pair in features.items() for hook in _hooks(*pair)],
    }


def _verdict(found: Iterable[Trap]) -> str:
    severities = {trap.severity for trap in found}
    if Severity.FATAL in severities:
        return CANNOT_START
    return STARTS_WITH_CHANGES if Severity.CHANGE in severities else STARTS


def _commands(engine: ModuleType, plan: Plan) -> Iterator[str]:
    """With the variables that the forecast went by."""
    names = [
        "CUDA_VISIBLE_DEVICES",
        settings.FORCE,
        settings.OPS,
        settings.PREFER,
        settings.DISABLE,
    ]
    if any(each.tuning.path for each in plan.deployments):
        names.append(settings.CACHE_DIR)
    variables = {n: os.environ[n] for n in (*names, *engine.VARIABLES) if os.environ.get(n)}
    variables |= plan.deployments[0].launch.variables
    if not engine.allows_plugin(allowed := os.environ.get(engine.ALLOW_LIST, "sm12x")):
        others = filter(None, map(str.strip, allowed.split(",")))
        variables[engine.ALLOW_LIST] = ",".join(dict.fromkeys([*others, "sm12x"]))
    prefix = ["env"] * bool(variables) + secrets.Secrets().hide_variables(variables)
    return (secrets.join([*prefix, *words]) for words in plan.commands())


def _memory(plan: Plan) -> Report | None:
    if (budget := plan.budget) is None:
        return None
    return {
        "weight_bytes": budget.weight_bytes,
        "weights": [
            {"part": part, "format": str(format), "bytes": size}
            for (part, format), size in budget.weights.items()
        ],
        "draft_bytes": budget.draft,
        "cache_bytes": budget.cache,
        "context_length": budget.context,
    }


def _hooks(feature: Feature, why_off: str | None) -> Iterator[Report]:
    for hook in feature.hooks:
        state, problem = "moved" if why_off else "active", why_off
        if not hook.still_needed():
            state, problem = "retired", None
        yield {"target": hook.target, "state": state, "reason": hook.reason, "problem": problem}


def _traps(found: Iterable[Trap]) -> list[Report]:
    """The gravest first."""
    order = list(Severity)
    return [
        t._asdict() for t in sorted(dict.fromkeys(found), key=lambda t: order.index(t.severity))
    ]
