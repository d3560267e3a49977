"""Released JSON reports, and the keys that a later one has to keep."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def released(name):
    """As release 0.3.0 printed it. These files are never edited."""
    return json.loads((FOLDER / f"{name}-0.3.0.json").read_text())


def key_paths(value, path=""):
    """Every key at any depth, with the type of each value that is not null."""
    if isinstance(value, dict):
        return {found for key in value for found in key_paths(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path} if value is None else {path, f"{path}: {kind}"}
