"""Every environment variable that the plugin reads."""

import os

PLUGIN = "SM12X_PLUGIN"
FORCE = "SM12X_FORCE"

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in _ON + _OFF:
        raise ValueError(f"{variable} is {os.environ[variable]!r}; expected 1 or 0")
    return value in _ON
