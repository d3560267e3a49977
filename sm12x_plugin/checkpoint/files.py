"""Finds and reads a checkpoint's small files, on disk or on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from sm12x_plugin.checkpoint import headers
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Model, describe
from sm12x_plugin.checkpoint.presets import PRESETS, Preset
from sm12x_plugin.core.formats import other_format
from sm12x_plugin.core.json_file import read_object

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)", re.ASCII)
_HUB_ADDRESS = re.compile(
    r"(https?://)?(www\.)?(huggingface|hf)\.co/(?P<name>[\w.-]+/[\w.-]+)"
    r"(/(tree|blob|resolve|raw)/(?P<revision>[\w.-]+)(/config\.json)?)?/?([?#].*)?"
)
CONFIG, _MODELOPT = "config.json", "hf_quant_config.json"
UNFETCHED = other_format(f"not known, as {_MODELOPT} could not be fetched")


class Checkpoint(NamedTuple):
    # What to give an engine: a folder, or a name on the Hub.
    name: str
    # The config that was read. A preset has none.
    file: Path | None
    model: Model
    revision: str | None = None


def preset_of(source: str) -> Preset | None:
    """Return the preset of this name, unless a file or folder has the name too."""
    preset = PRESETS.get(source.lower())
    return preset if preset and not Path(source).exists() else None


def of_preset(preset: Preset) -> Checkpoint:
    return Checkpoint(preset.name, None, describe(preset.config))


def find(source: str, revision: str | None = None) -> Checkpoint:
    """Load what a user typed, which may also be a preset or an address on the Hub."""
    if preset := preset_of(source):
        return of_preset(preset)
    if address := _HUB_ADDRESS.fullmatch(source):
        source, revision = address["name"], revision or address["revision"]
    return load(source, None if revision == "main" else revision)


def load(source: str, revision: str | None = None) -> Checkpoint:
    """Load a folder, a config file or a name on the Hub. Raises CheckpointError."""
    is_complete = True
    try:
        path = Path(source).expanduser()
        if not path.exists() and _HUB_NAME.fullmatch(source):
            name, (config, is_complete) = source, _download(source, revision)
        else:
            config = path / CONFIG if path.is_dir() else path
            name = os.path.abspath(config.parent)
        contents = _read(config), _modelopt_beside(config)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{source!r}: {getattr(error, 'strerror', error)}") from error
    try:
        model = describe(*contents)
    except CheckpointError as error:
        raise CheckpointError(f"{str(config)!r}: {error}") from error
    if not (is_complete or model.quantization):
        model = model.with_formats(UNFETCHED, UNFETCHED)
    return Checkpoint(name, config, model, revision)


def modelopt_of(name: str) -> dict[str, Any] | None:
    """Read hf_quant_config.json of a folder, or of a model on the Hub. Raises CheckpointError."""
    config = load(name).file
    return _modelopt_beside(config) if config else None


def _modelopt_beside(config: Path) -> dict[str, Any] | None:
    beside = config.with_name(_MODELOPT)
    return _read(beside) if beside.exists() else None


def stored_dtype(folder: Path, suffix: str) -> str | None:
    """Return the safetensors dtype of a tensor whose name ends so, if it is in the folder."""
    from safetensors import SafetensorError

    for shard in sorted(folder.glob("*.safetensors")):
        try:
            tensors = headers.of_shard(shard)
        except (OSError, SafetensorError):
            continue  # The engine has its own words for a damaged shard.
        for name, header in tensors.items():
            if name.endswith(suffix):
                return header.dtype
    return None


def _read(file: Path) -> dict[str, Any]:
    try:
        return read_object(file)
    except ValueError as error:
        raise CheckpointError(f"{str(file)!r}: {error}") from error


def _download(name: str, revision: str | None) -> tuple[Path, bool]:
    """Download the config, and say whether the Hub or its cache knows what lies beside it."""
    from huggingface_hub import errors, hf_hub_download

    try:
        config = Path(hf_hub_download(name, CONFIG, revision=revision))
        try:
            hf_hub_download(name, _MODELOPT, revision=revision)
        except errors.EntryNotFoundError as error:
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            return config, not is_offline or _is_known_missing(name, revision)
    except Exception as error:  # The Hub's client has changed HTTP library, and so its errors.
        reason = "{}: {}".format(type(error).__name__, str(error).strip().partition("\n")[0])
        if isinstance(error, errors.RepositoryNotFoundError):  # So is a gated one.
            reason = "check the name or, if the model is gated or private, run hf auth login"
        raise CheckpointError(
            f"{name!r} is not a file or folder here, and the Hugging Face Hub did not give its "
            f"{CONFIG}: {reason}"
        ) from error
    return config, True


def _is_known_missing(name: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(name, _MODELOPT, revision=revision) is not None
