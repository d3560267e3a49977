"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, and their way to the workers."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.core import settings
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines.contract import version_of
from sm12x_plugin.engines.enable import NAME, autotuning_feature, flag_feature, results_feature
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
    _carried = Options(bool(carried.get("force")), ops, *lists)
    if is_first:  # The planners read the switches there, and the remedies the ops.
        os.environ[settings.DISABLE] = ",".join(_carried.disabled)
        os.environ[settings.OPS] = ",".join(ops) or "none"
        carried["triton"] = version_of("triton")  # A worker's may not be the launcher's.
        installer.report()
    return _carried


def last_config() -> Any:
    """vLLM has a current one only while it builds and loads the model."""
    current_options()
    return _config


def note_taken(layer: LayerSpec) -> None:
    """Record that our kernels take a layer whole, in the config, which keys vLLM's caches.

    That changes what vLLM compiles. Which kernel gets a batch size of a shared layer does not.
    """
    extra = getattr(_config, "additional_config", None)
    if isinstance(extra, dict) and isinstance(carried := extra.get(NAME), dict):
        carried["whole"] = sorted({*carried.get("whole", ()), f"{layer.key} {layer.format.name}"})


installer = Installer(log_once, lambda: current_options() is not None)


def _carry_to_workers(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Ray may drop our variables, but every worker gets the config. It keys compile caches too."""
    if settings.is_on(settings.PLUGIN) and not installer.why_off(SETTINGS):
        options = Options.from_environment()
        if self.moe_backend == NAME:  # vLLM's oracles for MX and NVFP4 do not know that name.
            self.moe_backend = "auto"
            options = options._replace(prefer=tuple(dict.fromkeys(("moe", *options.prefer))))
        carried = {"version": __version__} | {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in options._asdict().items()
        }
        if isinstance(self.additional_config, dict):
            self.additional_config = {**self.additional_config, NAME: carried}
        else:
            message = f"additional_config is not a dict, so Ray workers need {settings.PLUGIN}=1"
            log_once(logging.WARNING, message)
        if self.moe_backend != "auto":
            log_once(logging.INFO, f"leaving MoE layers to --moe-backend {self.moe_backend}")
    if settings.is_on(settings.PLUGIN):
        log_once(logging.INFO, f"plugin {__version__} is enabled")
        installer.report()
    return original(self, *args, **kwargs)


RESULTS = results_feature(
    compat.ENGINE, "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model", log_once
)
AUTOTUNING = autotuning_feature(compat.ENGINE, "vllm.v1.worker.gpu_worker:kernel_warmup")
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
