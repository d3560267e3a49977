"""What a command is to measure: a model's layers on one rank, beside the installed engines."""

from importlib import util
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from sm12x_plugin.bench import presets
from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import describe
from sm12x_plugin.engines.sglang import baselines as sglang
from sm12x_plugin.engines.vllm import baselines as vllm
from sm12x_plugin.policy.deployment import Deployment, Software
from sm12x_plugin.policy.layers import ModelLayer, layers_of
from sm12x_plugin.policy.ops import Options

ENGINES = (vllm, sglang)


class Workload(NamedTuple):
    name: str
    ranks: int | None
    layers: list[ModelLayer]
    # Why other layers are not among them.
    left_out: list[str]
    # The `peers` module of each that is installed.
    engines: list[ModuleType]


def title(name: str, ranks: int | None) -> str:
    return f"{name} at TP {ranks}" if ranks else name


def installed_engines() -> list[ModuleType]:
    return [engine for engine in ENGINES if util.find_spec(engine.PACKAGE)]


def find(source: str, ranks: int | None) -> Workload:
    """A file or folder comes before a preset of its name. Raises CheckpointError."""
    engines = installed_engines()
    is_preset = source in (*presets.MODELS, presets.SUITE) and not Path(source).exists()
    if is_preset and source == presets.SUITE:
        if ranks is not None:
            raise CheckpointError(f"the {source}'s layers are sharded already, so leave out --tp")
        return Workload(source, None, list(presets.SUITE_LAYERS), [], engines)
    if is_preset:
        preset = presets.MODELS[source]
        checkpoint = files.Checkpoint(source, Path(), describe(preset.config))
        ranks = ranks or preset.ranks
    else:
        checkpoint, ranks = files.load(source), ranks or 1
    # Any FP8 card can be measured, and has the layers that sm_120 would.
    deployment = Deployment(checkpoint, ranks, (12, 0), Software({}, None, False), Options(True))
    try:
        layers, left_out = layers_of(deployment, sglang in engines)
        if not layers:
            raise CheckpointError("; ".join(left_out) or "it has no layers of a known shape")
    except CheckpointError as error:
        raise CheckpointError(f"{source!r}: {error}") from error
    return Workload(checkpoint.name, ranks, layers, left_out, engines)
