"""Every environment variable that the plugin reads."""

import os
from pathlib import Path

# The plugin's name in flags, and that of its kernels in reports.
NAME = "sm12x"

PLUGIN = "SM12X_PLUGIN"
FORCE = "SM12X_FORCE"
OPS = "SM12X_OPS"
PREFER = "SM12X_PREFER"
CACHE_DIR = "SM12X_CACHE_DIR"
DISABLE = "SM12X_DISABLE"
ALL_REDUCE = "SM12X_ALL_REDUCE"
REQUIRE = "SM12X_REQUIRE"
# `sm12x prepare` sets this for the server that it starts.
PREPARING = "SM12X_PREPARING"
VARIABLES = (PLUGIN, FORCE, OPS, PREFER, CACHE_DIR, DISABLE, ALL_REDUCE, REQUIRE, PREPARING)

KERNEL_SWITCHES = SCALED_MMA, PDL = "block-scaled-mma", "dependent-launch"
RACE, LINK_CHECK, INDEXER_SPLIT = "race", "link-check", "indexer-split"
SWITCHES = (*KERNEL_SWITCHES, RACE, LINK_CHECK, INDEXER_SPLIT)

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in _ON + _OFF:
        raise ValueError(f"{variable} is {os.environ[variable]!r}; expected 1 or 0")
    return value in _ON


def disabled() -> tuple[str, ...]:
    return names_in(DISABLE, SWITCHES) or ()


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(CACHE_DIR) or f"{caches}/sm12x-plugin"))


def names_in(variable: str, known: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the known names that a variable lists, or None if it is unset. Raises ValueError."""
    value = os.environ.get(variable, "")
    names = set(value.lower().replace(",", " ").split())
    if names != {"none"} and not names <= set(known):
        raise ValueError(f"{variable} is {value!r}; expected some of {','.join(known)}, or none")
    return tuple(name for name in known if name in names) if names else None
