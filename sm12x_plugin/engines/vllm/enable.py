"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, and their way to the workers."""

import logging
import os
from collections.abc import Callable
from typing import Any

import msgspec

from sm12x_plugin import __version__, ops
from sm12x_plugin.core import settings, status
from sm12x_plugin.core.packages import version_of
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.core.spec import Spec, format_of
from sm12x_plugin.engines.enable import (
    autotuning_feature,
    flag_feature,
    refuse_if_required,
    results_feature,
    weights_feature,
)
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.installer import Installer
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.policy.options import Options

_STATUS_CALL = "sm12x_status"

_carried: Options | None = None
_config: Any = None


def current_options() -> Options | None:
    """Return what the user asked of the plugin, or None if it is not enabled."""
    global _carried, _config
    config = compat.get_current_vllm_config_or_none()
    # vLLM asks about a layer again when it reloads weights, and torch.compile traces some calls.
    if _carried and (config is None or (config is _config and _carried_in(config) is not None)):
        return _carried
    _config = config or _config
    if (carried := _carried_in(config)) is None:
        return Options.from_environment() if settings.is_on(settings.PLUGIN) else None
    is_first, defaults = _carried is None, Options(False, tuple(ops.registry()))._asdict()
    _carried = msgspec.convert([carried.get(*field) for field in defaults.items()], Options)
    if is_first:  # The planners read the switches there, and the remedies the ops.
        os.environ[settings.DISABLE] = ",".join(_carried.disabled)
        os.environ[settings.OPS] = ",".join(_carried.ops) or "none"
        carried["triton"] = version_of("triton")  # A worker's may not be the launcher's.
        installer.report()
    return _carried


def _carried_in(config: Any) -> dict[str, Any] | None:
    """Return the plugin's part of a config of vLLM's, if it has one."""
    extra = getattr(config, "additional_config", None)
    carried = extra.get(NAME) if isinstance(extra, dict) else None
    return carried if isinstance(carried, dict) else None


def last_config() -> Any:
    """Return vLLM's latest config. It has a current one only while it loads the model."""
    current_options()
    return _config


def note_taken(layer: Spec) -> None:
    """Record that our kernels take a layer whole, in the config, which keys vLLM's caches.

    That changes what vLLM compiles. Which kernel gets a batch size of a shared layer does not.
    """
    if (carried := _carried_in(_config)) is not None:
        carried["whole"] = sorted(
            {*carried.get("whole", ()), f"{layer.key} {format_of(layer).name}"}
        )


installer = Installer(log_once, lambda: current_options() is not None)


def _carry_to_workers(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Put the settings in the config, which every Ray worker gets and which keys compile caches."""
    if settings.is_on(settings.PLUGIN) and not installer.why_off(SETTINGS):
        options = Options.from_environment()
        if self.moe_backend == NAME:  # vLLM's oracles for MX and NVFP4 do not know that name.
            self.moe_backend = "auto"
            options = options._replace(prefer=tuple(dict.fromkeys(("moe", *options.prefer))))
        carried = {"version": __version__} | msgspec.json.decode(
            msgspec.json.encode(options._asdict())
        )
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
        refuse_if_required(installer.why_off(RESULTS))
    return original(self, *args, **kwargs)


def _after_warm_up(worker: Any) -> None:
    """Answer the front end's call for the status. vLLM's warm-up has run every layer."""
    server = compat.ENGINE.server
    setattr(worker, _STATUS_CALL, lambda: msgspec.to_builtins(server.status))
    server.expect_to_serve()


async def _publish(original: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
    """Ask the workers once what they serve, and keep that in the front end's metrics."""
    value = await original(client, *args, **kwargs)
    try:
        statuses = msgspec.convert(await client.collective_rpc(_STATUS_CALL), list[status.Status])
    except Exception as error:  # vLLM raises a plain Exception for a worker that lacks the plugin.
        log_once(logging.WARNING, f"the metrics do not show the plugin: {error}")
    else:
        for each in statuses:
            status.publish(each)
    return value


RESULTS = results_feature(
    compat.ENGINE, "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model", _after_warm_up
)
METRICS = Feature(
    compat.ENGINE,
    "the metrics",
    (
        Hook(
            "vllm.entrypoints.launchers.api_server.entry:init_app_state",
            ("engine_client",),
            _publish,
            "/metrics shows what the plugin serves",
        ),
    ),
    builds_on=RESULTS,
)
WEIGHTS = weights_feature(
    compat.ENGINE,
    "vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.load_weights",
    ("self", "model"),
)
AUTOTUNING = autotuning_feature(compat.ENGINE, "vllm.v1.worker.gpu_worker:kernel_warmup")
FLAG = flag_feature(compat.ENGINE, "vllm.engine.arg_utils:EngineArgs.add_cli_args")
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
