"""The steps of SGLang's argument resolution at which gates and switches act."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.sglang import config, gates
from sm12x_plugin.engines.sglang.launcher import Launch
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.engines.sglang.mx_runner import choose_mx_runner

Step = Callable[[Any], None]


def _act(server_args: Any, *actions: Callable[[Launch], None]) -> None:
    """A gate raises ValueError. What else goes wrong must not stop an engine that would run."""
    for action in actions:
        try:
            if launch := Launch.if_enabled(server_args):
                action(launch)
        except (AttributeError, ImportError, TypeError) as error:
            message = f"this SGLang version is not supported; {action.__name__} is skipped: {error}"
            log_once(logging.WARNING, message)


def _model_defaults(original: Step, server_args: Any) -> None:
    """Gated at once, because the steps that follow size memory and graphs by the runner."""
    _act(server_args, config.note_explicit_settings)
    original(server_args)
    _act(server_args, gates.check_fp4_gemm, gates.check_moe_runners, choose_mx_runner)


def _format_defaults(original: Step, server_args: Any) -> None:
    original(server_args)
    _act(server_args, gates.check_moe_runners, gates.check_mxfp8_experts, choose_mx_runner)


def _environment(original: Step, server_args: Any) -> None:
    """This step has SGLang's last word on its variables, so ours comes after it."""
    original(server_args)
    _act(server_args, config.apply_switches)


HOOKS = tuple(
    Hook(f"sglang.srt.arg_groups.{step}", ("server_args",), around, reason)
    for step, around, reason in (
        (
            "model_hook:handle_model_specific_adjustments",
            _model_defaults,
            "FP4 GEMM and MoE backends are not checked against the card",
        ),
        (
            "moe_hook:handle_moe_kernel_config",
            _format_defaults,
            "MXFP8 experts fail on all but sm_10x, and only once their weights have loaded",
        ),
        (
            "serving_hook:handle_environment_variables",
            _environment,
            "DeepSeek-V4's FP8 wo_a is off on sm_12x, even where the build can run it",
        ),
    )
)
