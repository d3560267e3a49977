"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, and their way to the workers."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.common import settings
from sm12x_plugin.engines import flag
from sm12x_plugin.engines.flag import NAME
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.vllm.log import log_once
from sm12x_plugin.policy.ops import Options

_moved_seams: list[str] = []
_carried: Options | None = None


def current_options() -> Options | None:
    """What the user asked of the plugin, or None if it is not enabled."""
    from vllm.config import get_current_vllm_config_or_none

    global _carried
    if (config := get_current_vllm_config_or_none()) is None and _carried:
        return _carried  # vLLM asks about a layer again when it reloads weights.
    extra = getattr(config, "additional_config", None)
    carried = extra.get(NAME) if isinstance(extra, dict) else None
    if isinstance(carried, dict):
        ops = tuple(carried.get("ops", settings.ALL_OPS))
        _carried = Options(bool(carried.get("force")), ops, bool(carried.get("named")))
        _report_moved_seams()
        return _carried
    return Options.if_enabled()


def was_enabled() -> bool:
    """For hooks that fire in a forward pass, when no config is current."""
    return _carried is not None or settings.is_on(settings.PLUGIN)


def note_moved_seam(loss: str, problem: str | None) -> None:
    """The warning waits until the plugin is enabled."""
    if problem is not None:
        _moved_seams.append(f"{loss}: {problem}")
        if was_enabled():
            _report_moved_seams()


def _report_moved_seams() -> None:
    for problem in _moved_seams:
        log_once(logging.WARNING, f"this vLLM version is not supported; {problem}")


def _add_flag(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    parser = original(parser, *args, **kwargs)
    flag.add_to(parser, log_once)
    return parser


def _carry_to_workers(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Ray may drop our variables, but every worker gets the config. It keys compile caches too."""
    if settings.is_on(settings.PLUGIN):
        force, ops, named = Options.from_environment()
        carried = {"version": __version__, "force": force, "ops": list(ops), "named": named}
        if isinstance(self.additional_config, dict):
            self.additional_config = {**self.additional_config, NAME: carried}
        else:
            message = f"additional_config is not a dict, so Ray workers need {settings.PLUGIN}=1"
            log_once(logging.WARNING, message)
        log_once(logging.INFO, f"plugin {__version__} is enabled")
        _report_moved_seams()
        if self.moe_backend not in ("auto", NAME):
            log_once(logging.INFO, f"leaving MoE layers to --moe-backend {self.moe_backend}")
    return original(self, *args, **kwargs)


_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
# Each hook, after what is lost without it.
HOOKS = {
    f"--plugin is missing, so set {settings.PLUGIN}=1": Hook(
        f"{_ARGUMENTS}.add_cli_args", ("parser",), _add_flag, "adds --plugin"
    ),
    f"Ray workers need {settings.PLUGIN}=1 set themselves": Hook(
        f"{_ARGUMENTS}.create_engine_config",
        ("self",),
        _carry_to_workers,
        "carries the plugin's settings to the workers",
    ),
}
