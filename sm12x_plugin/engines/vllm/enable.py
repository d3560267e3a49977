"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, and their way to the workers."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines.contract import version_of
from sm12x_plugin.engines.enable import NAME, flag_feature, results_feature
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.installer import Installer
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once

_carried: Options | None = None
_config: Any = None


def current_options() -> Options | None:
    """What the user asked of the plugin, or None if it is not enabled."""
    global _carried, _config
    if (config := compat.get_current_vllm_config_or_none()) is None and _carried:
        return _carried  # vLLM asks about a layer again when it reloads weights.
    _config = config or _config
    extra = getattr(config, "additional_config", None)
    if not (isinstance(extra, dict) and isinstance(carried := extra.get(NAME), dict)):
        return Options.if_enabled()
    is_first, ops = _carried is None, tuple(carried.get("ops", settings.ALL_OPS))
    lists = (tuple(carried.get(name, ())) for name in ("prefer", "disabled", "all_reduce"))
    _carried = Options(bool(carried.get("force")), ops, bool(carried.get("named")), *lists)
    if is_first:
        if _carried.disabled:  # The planners read it there.
            os.environ[settings.DISABLE] = ",".join(_carried.disabled)
        note_machine()  # A worker's may not be the launcher's.
        installer.report()
    return _carried


def last_config() -> Any:
    """vLLM has a current one only while it builds and loads the model."""
    current_options()
    return _config


def note_machine() -> None:
    """In the config, which keys the compile cache."""
    extra = getattr(_config, "additional_config", None)
    if isinstance(extra, dict) and isinstance(carried := extra.get(NAME), dict):
        carried["machine"] = machine()


def machine() -> str:
    """What else the choice of kernels depends on. vLLM's caches know the card."""
    return f"Triton {version_of('triton')}, tuning {tuning.fingerprint()}"


installer = Installer(log_once, lambda: current_options() is not None)


def _carry_to_workers(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Ray may drop our variables, but every worker gets the config. It keys compile caches too."""
    if settings.is_on(settings.PLUGIN) and not installer.why_off(SETTINGS):
        force, ops, named, prefer, disabled, all_reduce = Options.from_environment()
        carried = {"version": __version__, "force": force, "ops": list(ops), "named": named}
        carried |= {"prefer": list(prefer), "disabled": list(disabled), "machine": machine()}
        carried |= {"all_reduce": list(all_reduce)} if all_reduce else {}
        if isinstance(self.additional_config, dict):
            self.additional_config = {**self.additional_config, NAME: carried}
        else:
            message = f"additional_config is not a dict, so Ray workers need {settings.PLUGIN}=1"
            log_once(logging.WARNING, message)
        if self.moe_backend not in ("auto", NAME):
            log_once(logging.INFO, f"leaving MoE layers to --moe-backend {self.moe_backend}")
    if settings.is_on(settings.PLUGIN):
        log_once(logging.INFO, f"plugin {__version__} is enabled")
        installer.report()
    return original(self, *args, **kwargs)


RESULTS = results_feature(
    compat.ENGINE, "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model", log_once
)
FLAG = flag_feature(compat.ENGINE, "vllm.engine.arg_utils:EngineArgs.add_cli_args", log_once)
SETTINGS = Feature(
    compat.ENGINE,
    f"settings for Ray workers, which otherwise need {settings.PLUGIN}=1 themselves",
    (
        Hook(
            compat.CREATE_CONFIG,
            ("self",),
            _carry_to_workers,
            "carries the plugin's settings to the workers",
        ),
    ),
    needs=("EngineArgs",),
)
