"""Applies `policy.config_rules` to SGLang's environment variables."""

import logging

from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.server_args import (
    ENVIRONMENT,
    MODEL_DEFAULTS,
    ServerArgsView,
    at_step,
)
from sm12x_plugin.policy import config_rules

_explicit: dict[config_rules.Rule, bool | None] = {}


def note_explicit_settings(view: ServerArgsView) -> None:
    """Before SGLang's own overrides, which look afterwards as if the user had set them."""
    for rule in config_rules.SGLANG:
        if (variable := getattr(compat.envs, rule.variable, None)) is not None:
            _explicit[rule] = variable.get() if variable.is_set() else None


def apply_rules(view: ServerArgsView) -> None:
    while _explicit:
        rule, explicit = _explicit.popitem()
        if (decision := rule.decide(view, explicit)) is None:
            continue
        variable = getattr(compat.envs, rule.variable)
        if explicit is None:
            variable.clear()  # The global default may do, and does not pass for explicit.
        if variable.get() != decision.on:
            variable.set(decision.on)
        state = "on" if decision.on else "off"
        log_once(logging.INFO, f"{rule.variable} is {state}: {decision.why}")


FEATURE = Feature(
    compat.ENGINE,
    "the switch for FP8 wo_a",
    (
        at_step(
            MODEL_DEFAULTS,
            "your own settings are told from SGLang's overrides",
            before=note_explicit_settings,
        ),
        at_step(
            ENVIRONMENT,
            "DeepSeek-V4's FP8 wo_a is off on sm_12x, even where the build can run it",
            apply_rules,
        ),
    ),
    needs=(*compat.LAUNCHER, *compat.SWITCHES),
)
