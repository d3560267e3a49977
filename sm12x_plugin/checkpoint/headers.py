"""Reads the names and shapes of a checkpoint's tensors, and none of their values."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_INDEX = "model.safetensors.index.json"


class Header(NamedTuple):
    # As safetensors spells it, such as "F8_E4M3".
    dtype: str
    shape: tuple[int, ...]


class Headers(NamedTuple):
    # An index alone gives no header.
    tensors: Mapping[str, Header | None] = {}
    total_bytes: int | None = None


def read(name: str, revision: str | None = None) -> Headers:
    """Read a folder or a model on the Hub. The result is empty if neither shards nor index open."""
    # The engine has its own words for a damaged file, and the Hub's client has errors of any type.
    with contextlib.suppress(Exception):
        return in_folder(Path(name)) if Path(name).is_dir() else _on_the_hub(name, revision)
    return Headers()


def in_folder(folder: Path) -> Headers:
    """Read the shards, or only their index while some are still to be downloaded."""
    shards, listed = sorted(folder.glob("*.safetensors")), Headers()
    if (folder / _INDEX).is_file():
        index = json.loads((folder / _INDEX).read_bytes())
        shards = [folder / name for name in sorted(set(index["weight_map"].values()))]
        total = (index.get("metadata") or {}).get("total_size")
        listed = Headers(dict.fromkeys(index["weight_map"]), total and int(total))
    if not (shards and all(map(Path.is_file, shards))):
        return listed
    tensors = {name: header for shard in shards for name, header in of_shard(shard).items()}
    return Headers(tensors, sum(shard.stat().st_size for shard in shards))


def of_shard(shard: Path) -> dict[str, Header]:
    """Read the header of one safetensors file."""
    from safetensors import safe_open

    with safe_open(shard, "numpy") as file:
        tensors = {name: file.get_slice(name) for name in file.offset_keys()}
        return {name: Header(t.get_dtype(), tuple(t.get_shape())) for name, t in tensors.items()}


def _on_the_hub(name: str, revision: str | None) -> Headers:
    """Go by the Hub's cache, with the index added. Each shard's header would take a request."""
    from huggingface_hub import errors, get_safetensors_metadata, hf_hub_download

    try:
        return in_folder(Path(hf_hub_download(name, _INDEX, revision=revision)).parent)
    except errors.EntryNotFoundError:
        (shard,) = get_safetensors_metadata(name, revision=revision).files_metadata.values()
    tensors = {key: Header(each.dtype, tuple(each.shape)) for key, each in shard.tensors.items()}
    return Headers(tensors, max(each.data_offsets[1] for each in shard.tensors.values()))
