"""Every environment variable that the plugin reads."""

import os
from pathlib import Path

PLUGIN = "SM12X_PLUGIN"
FORCE = "SM12X_FORCE"
OPS = "SM12X_OPS"
CACHE_DIR = "SM12X_CACHE_DIR"

ALL_OPS = ("moe", "linear")

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in _ON + _OFF:
        raise ValueError(f"{variable} is {os.environ[variable]!r}; expected 1 or 0")
    return value in _ON


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(CACHE_DIR) or f"{caches}/sm12x-plugin"))


def names_ops() -> bool:
    return bool(_named_ops())


def _named_ops() -> set[str]:
    return set(os.environ.get(OPS, "").lower().replace(",", " ").split())


def chosen_ops() -> tuple[str, ...]:
    """All of them unless SM12X_OPS names some. "none" leaves only the gates and config hooks."""
    value, names = os.environ.get(OPS), _named_ops() or set(ALL_OPS)
    if names != {"none"} and not names <= set(ALL_OPS):
        raise ValueError(f"{OPS} is {value!r}; expected some of {','.join(ALL_OPS)}, or none")
    return tuple(op for op in ALL_OPS if op in names)
