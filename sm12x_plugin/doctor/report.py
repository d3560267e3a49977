"""The report, as the data that `--json` prints."""

import dataclasses
import shlex
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.core.capability import Card, dotted
from sm12x_plugin.core.settings import Options
from sm12x_plugin.core.tuning import LEAST_GAIN, Tuning
from sm12x_plugin.doctor import traps
from sm12x_plugin.doctor.machine import find_tuning
from sm12x_plugin.engines.contract import DISTRIBUTIONS
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.sglang import forecast as sglang
from sm12x_plugin.engines.vllm import forecast as vllm
from sm12x_plugin.policy.deployment import Deployment, Software, Trap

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
        | {"nvcc": software.nvcc and dotted(software.nvcc)}
        | ({"nvcc from pip": dotted(software.pip_nvcc)} if software.pip_nvcc else {}),
        "model": checkpoint and _model(checkpoint, ranks),
        "tuning": [_tuning(tuning, software) for tuning in tunings.values() if tuning.path],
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
            "format": str(experts.format),
            "experts": experts.number,
            "top_k": experts.top_k,
            "hidden_size": model.hidden,
            "intermediate_size": experts.inner,
        },
    }


def _tuning(tuning: Tuning, software: Software) -> Report:
    return {
        "file": str(tuning.path),
        "shapes": list(tuning.plans),
        "timings": [
            t._asdict() | {"due": software.versions.get(t.engine, t.release) != t.release}
            for t in tuning.timings
        ],
        "faster_peers": {
            t.format_1_key: {"kernel": t.kernel, "speedup": t.speedup}
            for t in tuning.timings
            if t.speedup > LEAST_GAIN or not t.tokens
        },
    }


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
        found += traps.of_shards(engine, deployment)
    flags = dict.fromkeys(flag for trap in found for flag in trap.flags)
    # The rest is about the command that we print, whose only flags are for expert parallelism.
    deployments = [dataclasses.replace(d, expert_parallel=bool(flags)) for d in deployments]
    found += [trap for deployment in deployments for trap in engine.traps(deployment)]
    features = {
        feature: feature.why_off() for feature in engine.FEATURES if installed and feature.hooks
    }
    return {
        "name": engine.NAME,
        "installed": installed,
        "features": [
            {"name": feature.name, "on": why_off is None, "why_off": why_off}
            for feature, why_off in features.items()
        ],
        "hooks": [hook for pair in features.items() for hook in _hooks(*pair)],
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


def _hooks(feature: Feature, why_off: str | None) -> Iterator[Report]:
    for hook in feature.hooks:
        state, problem = "moved" if why_off else "active", why_off
        if not hook.still_needed():
            state, problem = "retired", None
        yield {"target": hook.target, "state": state, "reason": hook.reason, "problem": problem}


def _traps(found: Iterable[Trap]) -> list[Report]:
    return [
        {"name": trap.name, "problem": trap.problem, "remedy": trap.remedy}
        for trap in dict.fromkeys(found)
    ]
