"""Every environment variable that the plugin reads."""

import os
from pathlib import Path
from typing import NamedTuple

PLUGIN = "SM12X_PLUGIN"
FORCE = "SM12X_FORCE"
OPS = "SM12X_OPS"
PREFER = "SM12X_PREFER"
CACHE_DIR = "SM12X_CACHE_DIR"
VARIABLES = (PLUGIN, FORCE, OPS, PREFER, CACHE_DIR)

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


class Options(NamedTuple):
    """What the user asked of the plugin."""

    force: bool
    # Without any, only the gates and config rules act.
    ops: tuple[str, ...] = ALL_OPS
    # The user named those ops, which overrules measurements and native MX kernels.
    named: bool = False
    # The ops that take every layer and batch size that has not been measured.
    prefer: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls) -> "Options":
        ops, prefer = _ops_in(OPS), _ops_in(PREFER)
        return cls(is_on(FORCE), ALL_OPS if ops is None else ops, ops is not None, prefer or ())

    @classmethod
    def if_enabled(cls) -> "Options | None":
        return cls.from_environment() if is_on(PLUGIN) else None


def _ops_in(variable: str) -> tuple[str, ...] | None:
    value = os.environ.get(variable, "")
    names = set(value.lower().replace(",", " ").split())
    if names != {"none"} and not names <= set(ALL_OPS):
        raise ValueError(f"{variable} is {value!r}; expected some of {','.join(ALL_OPS)}, or none")
    return tuple(op for op in ALL_OPS if op in names) if names else None
