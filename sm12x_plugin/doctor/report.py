"""The report, as the data that `--json` prints."""

import shlex
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.common.capability import dotted
from sm12x_plugin.common.tuning import Tuning
from sm12x_plugin.doctor import traps
from sm12x_plugin.doctor.machine import DISTRIBUTIONS, Card, find_tuning
from sm12x_plugin.engines import hooks
from sm12x_plugin.engines.sglang import forecast as sglang
from sm12x_plugin.engines.vllm import forecast as vllm
from sm12x_plugin.policy.deployment import Deployment, Software, Trap
from sm12x_plugin.policy.ops import Options

Report = dict[str, Any]

# Rises only if a key goes or changes its meaning.
SCHEMA_VERSION = 1
_ENGINES = (vllm, sglang)


def build(
    checkpoint: Checkpoint | None,
    ranks: int,
    cards: Sequence[Card],
    software: Software,
    options: Options,
) -> Report:
    """Covers the engines that are installed, or both if neither is."""
    tunings = {card.capability: find_tuning(card) for card in cards}
    capabilities = list(tunings)
    deployments = [
        Deployment(checkpoint, ranks, capability, software, options, tuning)
        for capability, tuning in tunings.items()
        if checkpoint
    ]
    installed = [engine for engine in _ENGINES if engine.PACKAGE in software.versions]
    return {
        "schema_version": SCHEMA_VERSION,
        "cards": [{"name": card.name, "capability": dotted(card.capability)} for card in cards],
        "versions": {"sm12x-plugin": __version__}
        | {name: software.versions.get(name) for name in DISTRIBUTIONS}
        | {"nvcc": software.nvcc and dotted(software.nvcc)},
        "model": checkpoint and _model(checkpoint, ranks),
        "tuning": [_tuning(tuning) for tuning in tunings.values() if tuning.path],
        "traps": _traps(traps.of_machine(capabilities, software)),
        "engines": {
            engine.PACKAGE: _engine(engine, checkpoint, ranks, deployments, software)
            for engine in installed or _ENGINES
        },
    }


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
            "format": str(experts.scheme),
            "experts": experts.number,
            "top_k": experts.top_k,
            "hidden_size": model.hidden,
            "intermediate_size": experts.inner,
        },
    }


def _tuning(tuning: Tuning) -> Report:
    peers = {key: peer._asdict() for key, peer in tuning.faster_peers.items()}
    return {"file": str(tuning.path), "shapes": list(tuning.plans), "faster_peers": peers}


def _engine(
    engine: ModuleType,
    checkpoint: Checkpoint | None,
    ranks: int,
    deployments: Sequence[Deployment],
    software: Software,
) -> Report:
    installed = engine.PACKAGE in software.versions
    found = list(traps.of_installation(engine, software))
    for deployment in deployments:
        found += [*traps.of_shards(engine, deployment), *engine.traps(deployment)]
    flags = dict.fromkeys(flag for trap in found for flag in trap.flags)
    return {
        "name": engine.NAME,
        "installed": installed,
        "hooks": [_hook(hook) for hook in engine.all_hooks() if installed],
        "layers": [
            {"capability": dotted(deployment.capability), **pick._asdict()}
            for deployment in deployments
            for pick in engine.picks(deployment)
        ],
        # An engine resolves these once, by its first card.
        "settings": [s._asdict() for first in deployments[:1] for s in engine.settings(first)],
        "traps": _traps(found),
        "command": checkpoint and shlex.join([*engine.command(checkpoint.name, ranks), *flags]),
    }


def _hook(hook: hooks.Hook) -> Report:
    state, problem = hooks.status(hook)
    return {"target": hook.target, "state": state, "reason": hook.reason, "problem": problem}


def _traps(found: Iterable[Trap]) -> list[Report]:
    return [
        {"name": trap.name, "problem": trap.problem, "remedy": trap.remedy}
        for trap in dict.fromkeys(found)
    ]
