"""Finds and reads a checkpoint's small files, on disk or on the Hugging Face Hub."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Model, describe
from sm12x_plugin.core.json_file import read_object

# The limit of the safetensors format.
_MAX_HEADER_BYTES = 100_000_000
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)", re.ASCII)
_CONFIG, _MODELOPT = "config.json", "hf_quant_config.json"


class Checkpoint(NamedTuple):
    # What to give an engine: a folder, or a name on the Hub.
    name: str
    folder: Path
    model: Model


def load(source: str) -> Checkpoint:
    """`source` is a folder, a config file or a name on the Hub. Raises CheckpointError."""
    try:
        path = Path(source).expanduser()
        if not path.exists() and _HUB_NAME.fullmatch(source):
            name, config = source, _download(source)
        else:
            config = path / _CONFIG if path.is_dir() else path
            name = str(config.parent.absolute())
        contents = _read(config), _modelopt_beside(config)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{source!r}: {getattr(error, 'strerror', error)}") from error
    try:
        return Checkpoint(name, config.parent, describe(*contents))
    except CheckpointError as error:
        raise CheckpointError(f"{str(config)!r}: {error}") from error


def modelopt_of(name: str) -> dict[str, Any] | None:
    """hf_quant_config.json of a folder, or of a model on the Hub. Raises CheckpointError."""
    return _modelopt_beside(load(name).folder / _CONFIG)


def _modelopt_beside(config: Path) -> dict[str, Any] | None:
    beside = config.with_name(_MODELOPT)
    return _read(beside) if beside.exists() else None


def stored_dtype(folder: Path, suffix: str) -> str | None:
    """The safetensors dtype of a tensor whose name ends so, if the weights are in the folder."""
    for shard in sorted(folder.glob("*.safetensors")):
        try:
            with shard.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
            for name, tensor in header.items():
                if name.endswith(suffix):
                    return str(tensor["dtype"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue  # The engine has its own words for a damaged shard.
    return None


def _read(file: Path) -> dict[str, Any]:
    try:
        return read_object(file)
    except ValueError as error:
        raise CheckpointError(f"{str(file)!r}: {error}") from error


def _download(name: str) -> Path:
    """Both files land in one snapshot folder of the user's cache."""
    from huggingface_hub import errors, hf_hub_download

    try:
        config = Path(hf_hub_download(name, _CONFIG))
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(name, _MODELOPT)
    except Exception as error:  # The Hub's client has changed HTTP library, and so its errors.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name!r} is not a file or folder here, and the Hugging Face Hub did not give its "
            f"{_CONFIG}: {type(error).__name__}: {reason}"
        ) from error
    return config
