"""Finds what a command is to measure: a model's layers on one rank, and the installed engines."""

from importlib import util
from pathlib import Path
from typing import NamedTuple

from sm12x_plugin import ops
from sm12x_plugin.bench import presets
from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.spec import Spec
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.engines.sglang.compat import ENGINE as SGLANG
from sm12x_plugin.engines.vllm.compat import ENGINE as VLLM
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec, with_shared_expert

ENGINES = VLLM, SGLANG


class Workload(NamedTuple):
    """The layers that the plugin's kernels take, each with its role."""

    name: str
    ranks: int | None
    layers: dict[Spec, str]
    # Why other layers are not among them.
    left_out: list[str]
    # The engines that are installed.
    engines: list[Engine]
    dtype: str = "bfloat16"


def title(name: str, ranks: int | None) -> str:
    return f"{name} at TP {ranks}" if ranks else name


def installed_engines() -> list[Engine]:
    return [engine for engine in ENGINES if util.find_spec(engine.package)]


def find(source: str, ranks: int | None) -> Workload:
    """Find a file, a folder or else a preset of this name. Raises CheckpointError."""
    engines = installed_engines()
    if source in presets.SUITES and not Path(source).exists():
        if ranks is not None:
            raise CheckpointError(f"the {source}'s layers are sharded already, so leave out --tp")
        return Workload(source, None, presets.SUITES[source], [], engines)
    checkpoint, preset = files.find(source), files.preset_of(source)
    name, ranks = (source, ranks or preset.usual_ranks) if preset else (checkpoint.name, ranks or 1)
    try:
        layers, left_out = _layers_of(checkpoint.model, ranks, engines)
        if not layers:
            raise CheckpointError("; ".join(left_out) or "it has no layers of a known shape")
    except CheckpointError as error:
        raise CheckpointError(f"{source!r}: {error}") from error
    return Workload(name, ranks, layers, left_out, engines, checkpoint.model.dtype)


def _layers_of(
    model: Model, ranks: int, engines: list[Engine]
) -> tuple[dict[Spec, str], list[str]]:
    """Return the layers as the engines would build them, and why the others are left out."""
    layers: dict[Spec, str] = {}
    reasons = []
    for spec, role in ops.layers_of(model, ranks):
        if reason := spec.why_unsupported():
            reasons.append(reason)
        elif isinstance(spec, LinearSpec):
            for engine in engines or ENGINES:
                layers[spec._replace(format=engine.dense_as_loaded(model, spec.format))] = role
        else:
            layers[spec] = role
            may_fuse = any(engine.fuses_shared_expert for engine in engines)
            if (
                may_fuse
                and isinstance(spec, MoeSpec)
                and (fused := with_shared_expert(model, spec))
            ):
                layers[fused] = "experts with the shared one"
    return layers, list(dict.fromkeys(reasons))
