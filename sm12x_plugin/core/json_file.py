"""Reads a small JSON file that may hold anything."""

import json
from pathlib import Path
from typing import Any

MAX_BYTES = 16 * 2**20


def read_object(file: Path) -> dict[str, Any]:
    """Read a JSON object. Raises OSError, or ValueError with a message of one line."""
    if not file.is_file():
        raise ValueError("not a regular file" if file.exists() else "no such file")
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"over the limit of {MAX_BYTES // 2**20} MiB")
    try:
        # Given bytes, json works out the encoding and drops a byte-order mark.
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError("not a JSON object")
    return content
