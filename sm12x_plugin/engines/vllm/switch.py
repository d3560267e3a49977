"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, and their way to the workers."""

import argparse
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from sm12x_plugin import __version__
from sm12x_plugin.common import settings
from sm12x_plugin.engines import hooks
from sm12x_plugin.engines.vllm.log import log_once

NAME = "sm12x"

_moved_seams: list[str] = []


class Options(NamedTuple):
    force: bool


def current_options() -> Options | None:
    """What the user asked of the plugin, or None if it is not enabled."""
    from vllm.config import get_current_vllm_config_or_none

    extra = getattr(get_current_vllm_config_or_none(), "additional_config", None)
    carried = extra.get(NAME) if isinstance(extra, dict) else None
    if isinstance(carried, dict):
        _report_moved_seams()
        return Options(force=bool(carried.get("force")))
    if settings.is_on(settings.PLUGIN):
        return Options(force=settings.is_on(settings.FORCE))
    return None


def install(selection_problem: str | None) -> None:
    arguments = "vllm.engine.arg_utils:EngineArgs"
    flag = hooks.Hook(f"{arguments}.add_cli_args", ("parser",), _add_flag)
    carry = hooks.Hook(f"{arguments}.create_engine_config", ("self",), _carry_to_workers)
    problems = {
        "vLLM's own MoE kernels will run": selection_problem,
        f"--plugin is missing, so set {settings.PLUGIN}=1": hooks.install(flag),
        f"Ray workers need {settings.PLUGIN}=1 set themselves": hooks.install(carry),
    }
    _moved_seams[:] = [f"{effect}: {why}" for effect, why in problems.items() if why]
    if settings.is_on(settings.PLUGIN):
        _report_moved_seams()


def _report_moved_seams() -> None:
    for problem in _moved_seams:
        log_once(logging.WARNING, f"this vLLM version is not supported; {problem}")


class _Enable(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        # Extra API servers rebuild their arguments before they load plugins, but inherit this.
        os.environ[settings.PLUGIN] = "1"
        setattr(namespace, self.dest, values)
        _report_moved_seams()


def _add_flag(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    parser = original(parser, *args, **kwargs)
    try:
        parser.add_argument(
            "--plugin",
            action=_Enable,
            choices=[NAME],
            help="Run FP8 MoE layers on sm12x-plugin's kernels, on sm_120 and sm_121 GPUs.",
        )
    except argparse.ArgumentError:
        log_once(logging.WARNING, f"--plugin is already taken; enable with {settings.PLUGIN}=1")
    return parser


def _carry_to_workers(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Ray may drop our variables, but every worker gets the config. It keys compile caches too."""
    if settings.is_on(settings.PLUGIN):
        carried = {"version": __version__, "force": settings.is_on(settings.FORCE)}
        if isinstance(self.additional_config, dict):
            self.additional_config = {**self.additional_config, NAME: carried}
        else:
            message = f"additional_config is not a dict, so Ray workers need {settings.PLUGIN}=1"
            log_once(logging.WARNING, message)
        log_once(logging.INFO, f"plugin {__version__} is enabled")
        if self.moe_backend not in ("auto", NAME):
            log_once(logging.INFO, f"leaving MoE layers to --moe-backend {self.moe_backend}")
    return original(self, *args, **kwargs)
