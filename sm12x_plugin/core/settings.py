"""Every environment variable that the plugin reads."""

import os
from pathlib import Path
from typing import NamedTuple

PLUGIN = "SM12X_PLUGIN"
FORCE = "SM12X_FORCE"
OPS = "SM12X_OPS"
PREFER = "SM12X_PREFER"
CACHE_DIR = "SM12X_CACHE_DIR"
DISABLE = "SM12X_DISABLE"
ALL_REDUCE = "SM12X_ALL_REDUCE"
VARIABLES = (PLUGIN, FORCE, OPS, PREFER, CACHE_DIR, DISABLE, ALL_REDUCE)

ALL_OPS = ("moe", "linear", "mhc")
KERNEL_SWITCHES = SCALED_MMA, PDL = "block-scaled-mma", "dependent-launch"
RACE, LINK_CHECK = "race", "link-check"
SWITCHES = (*KERNEL_SWITCHES, RACE, LINK_CHECK)

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in _ON + _OFF:
        raise ValueError(f"{variable} is {os.environ[variable]!r}; expected 1 or 0")
    return value in _ON


def disabled() -> tuple[str, ...]:
    return _names_in(DISABLE, SWITCHES) or ()


def without(op: str) -> str:
    """Return the setting that leaves this op to the engine, beside those left to it already."""
    others = (other for other in Options.from_environment().ops if other != op)
    return f"{OPS}={','.join(others) or 'none'}"


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(CACHE_DIR) or f"{caches}/sm12x-plugin"))


class Options(NamedTuple):
    """What the user asked of the plugin."""

    force: bool
    # Without any, only the gates and config rules act.
    ops: tuple[str, ...] = ALL_OPS
    # The ops that run on our kernels at every batch size, untimed.
    prefer: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    # The lossy format that large all-reduces send, if any.
    all_reduce: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls) -> "Options":
        ops, prefer = _names_in(OPS, ALL_OPS), _names_in(PREFER, ALL_OPS) or ()
        lists = prefer, disabled(), _names_in(ALL_REDUCE, ("int8",)) or ()
        return cls(is_on(FORCE), ALL_OPS if ops is None else ops, *lists)

    @classmethod
    def if_enabled(cls) -> "Options | None":
        return cls.from_environment() if is_on(PLUGIN) else None


def _names_in(variable: str, known: tuple[str, ...]) -> tuple[str, ...] | None:
    value = os.environ.get(variable, "")
    names = set(value.lower().replace(",", " ").split())
    if names != {"none"} and not names <= set(known):
        raise ValueError(f"{variable} is {value!r}; expected some of {','.join(known)}, or none")
    return tuple(name for name in known if name in names) if names else None
