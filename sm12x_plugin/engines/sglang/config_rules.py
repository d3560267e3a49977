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

_explicit: list[bool | None] = []


def _note_explicit_setting(view: ServerArgsView) -> None:
    """Before SGLang's own overrides, which look afterwards as if the user had set them."""
    if (variable := getattr(compat.envs, config_rules.FP8_WO_A, None)) is not None:
        _explicit[:] = [variable.get() if variable.is_set() else None]


def _apply(view: ServerArgsView) -> None:
    if not (_explicit and config_rules.is_v4_on_sm12x(view.model, view.capability)):
        return
    build = compat.DEEPGEMM_SCALE_UE8M0, view.plugin_serves_wo_a(), view.stored_wo_a_dtype()
    decision = config_rules.fp8_wo_a(view.model, *build, explicit := _explicit.pop())
    variable, state = getattr(compat.envs, config_rules.FP8_WO_A), "on" if decision.on else "off"
    if explicit is None:
        variable.clear()  # The global default may do, and does not pass for explicit.
    if variable.get() != decision.on:
        variable.set(decision.on)
    log_once(logging.INFO, f"{config_rules.FP8_WO_A} is {state}: {decision.why}")


FEATURE = Feature(
    compat.ENGINE,
    "the switch for FP8 wo_a",
    (
        at_step(
            MODEL_DEFAULTS,
            "your own settings are told from SGLang's overrides",
            before=_note_explicit_setting,
        ),
        at_step(
            ENVIRONMENT,
            "DeepSeek-V4's FP8 wo_a is off on sm_12x, even where the build can run it",
            _apply,
        ),
    ),
    needs=(*compat.LAUNCHER, *compat.SWITCHES),
)
