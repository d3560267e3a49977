"""Turns on SGLang's switch for DeepSeek-V4's FP8 wo_a, where the build can really run that."""

import logging

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.engines.hooks import Feature
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.server_args import (
    ENVIRONMENT,
    MODEL_DEFAULTS,
    ServerArgsView,
    at_step,
)

FP8_WO_A = "SGLANG_OPT_FP8_WO_A_GEMM"
_explicit: list[bool | None] = []


def _note_explicit_setting(view: ServerArgsView) -> None:
    """Note the user's setting before SGLang's own overrides, which look the same afterwards."""
    if (variable := getattr(compat.envs, FP8_WO_A, None)) is not None:
        _explicit[:] = [variable.get() if variable.is_set() else None]


def _apply(view: ServerArgsView) -> None:
    is_v4 = view.model.architecture == "DeepseekV4ForCausalLM"
    if not (_explicit and is_v4 and is_sm12x(view.capability)):
        return
    build = compat.DEEPGEMM_SCALE_UE8M0, view.plugin_serves_wo_a(), view.stored_wo_a_dtype()
    is_on, why = _decide(view.model, *build, explicit := _explicit.pop())
    variable, state = getattr(compat.envs, FP8_WO_A), "on" if is_on else "off"
    if explicit is None:
        variable.clear()  # The global default may do, and does not pass for explicit.
    if variable.get() != is_on:
        variable.set(is_on)
    log_once(logging.INFO, f"{FP8_WO_A} is {state}: {why}")


def _decide(
    model: Model, has_deep_gemm: bool, has_ours: bool, dtype: str | None, explicit: bool | None
) -> tuple[bool, str]:
    """Return the switch's state and why. `dtype` is wo_a's, and `explicit` the user's setting."""
    if not (has_deep_gemm or has_ours):
        return False, "this build's DeepGEMM has no sm_12x kernels"  # SGLang insists.
    if explicit is not None:
        return explicit, "that is your own setting"
    if model.dense.block != (128, 128):
        return False, "FP8 wo_a needs scale blocks of 128x128"
    if dtype not in (None, "F8_E4M3"):
        return False, f"the checkpoint stores wo_a as {dtype}"
    evidence = "the checkpoint's wo_a is FP8" if dtype else "the config says that wo_a is FP8"
    runner = "this build's DeepGEMM" if has_deep_gemm else "the plugin's grouped kernel"
    return True, f"{evidence}, and {runner} can run it"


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
