"""What a command is to measure: a model's layers on one rank, beside the installed engines."""

from importlib import util
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from sm12x_plugin.bench import presets
from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint import layers as model_layers
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.layers import Activation, LayerSpec, LinearSpec
from sm12x_plugin.engines.sglang import baselines as sglang
from sm12x_plugin.engines.vllm import baselines as vllm

ENGINES = (vllm, sglang)


class Workload(NamedTuple):
    name: str
    ranks: int | None
    # Each with its role.
    layers: dict[LayerSpec, str]
    # Why other layers are not among them.
    left_out: list[str]
    # The `baselines` module of each that is installed.
    engines: list[ModuleType]


def title(name: str, ranks: int | None) -> str:
    return f"{name} at TP {ranks}" if ranks else name


def installed_engines() -> list[ModuleType]:
    return [engine for engine in ENGINES if util.find_spec(engine.PACKAGE)]


def find(source: str, ranks: int | None) -> Workload:
    """A file or folder comes before a preset of its name. Raises CheckpointError."""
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
    return Workload(name, ranks, layers, left_out, engines)


def _layers_of(
    model: Model, ranks: int, engines: list[ModuleType]
) -> tuple[dict[LayerSpec, str], list[str]]:
    """Those that the plugin's kernels take, and why the others are left out."""
    layers: dict[LayerSpec, str] = {}
    reasons = []
    if experts := model.experts:
        spec = model_layers.experts_spec(model, experts, ranks)
        reasons.append(spec.why_unsupported())
        if not reasons[0]:
            model_layers.share(experts.inner, ranks, "the experts' width")
            if experts.top_k > experts.number:
                raise CheckpointError(f"a token takes {spec.top_k} of its {spec.experts} experts")
            if spec.activation.name == "silu":
                spec = spec._replace(
                    activation=Activation(limit=model.config.number("swiglu_limit"))
                )
            layers[spec] = "experts"
            if sglang in engines and (fused := model_layers.with_shared_expert(model, spec)):
                layers[fused] = "experts with the shared one"
    for format in (model.dense, *model.other_dense):  # Each in every shape.
        if reason := LinearSpec(128, 128, format).why_unsupported():
            reasons.append(reason)
            continue
        for engine in engines or ENGINES:
            as_loaded = model._replace(dense=engine.dense_as_loaded(model._replace(dense=format)))
            layers.update(model_layers.dense_specs(as_loaded, ranks).items())
    return layers, list(filter(None, reasons))
