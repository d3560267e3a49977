"""Applies `policy.switches` to SGLang's environment variables."""

import logging

from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.launcher import Launch
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.policy import switches

_explicit: dict[switches.Switch, bool | None] = {}


def note_explicit_settings(launch: Launch) -> None:
    """Before SGLang's own overrides, which look afterwards as if the user had set them."""
    for switch in switches.SGLANG:
        if (variable := getattr(compat.envs, switch.variable, None)) is not None:
            _explicit[switch] = variable.get() if variable.is_set() else None


def apply_switches(launch: Launch) -> None:
    while _explicit:
        switch, explicit = _explicit.popitem()
        if (decision := switch.decide(launch, explicit)) is None:
            continue
        variable = getattr(compat.envs, switch.variable)
        if explicit is None:
            variable.clear()  # The global default may do, and does not pass for explicit.
        if variable.get() != decision.on:
            variable.set(decision.on)
        state = "on" if decision.on else "off"
        log_once(logging.INFO, f"{switch.variable} is {state}: {decision.why}")
