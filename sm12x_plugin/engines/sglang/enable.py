"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, which child processes inherit."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.core import settings, status, toolkit
from sm12x_plugin.engines.enable import (
    autotuning_feature,
    flag_feature,
    refuse_if_required,
    results_feature,
    weights_feature,
)
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.installer import Installer
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.policy.options import Options


def _announce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    Options.from_environment()  # A bad value is to stop the launcher, not a scheduler.
    log_once(logging.INFO, f"plugin {__version__} is enabled")
    installer.report()
    refuse_if_required(installer.why_off(RESULTS))
    toolkit.report(log_once)
    return original(*args, **kwargs)


def _after_warm_up(scheduler: Any) -> None:
    server = compat.ENGINE.server
    if compat.get_observability().enable_metrics:
        server.on_status = status.publish
        status.publish(server.status)
    if compat.get_exec().graph.cuda_graph_config.decode.backend != "disabled":
        server.expect_to_serve()
    elif server.falls_short():
        # Without graphs, no layer runs until SGLang sends itself a first request.
        def first_batch(*args: Any, **kwargs: Any) -> Any:
            del scheduler.run_batch
            result = scheduler.run_batch(*args, **kwargs)
            server.expect_to_serve()
            return result

        scheduler.run_batch = first_batch


FLAG = flag_feature(compat.ENGINE, "sglang.srt.server_args:ServerArgs.add_cli_args")
RESULTS = results_feature(
    compat.ENGINE,
    "sglang.srt.managers.scheduler:Scheduler.get_init_info",
    _after_warm_up,
    tuple(compat.RESULTS),
)
WEIGHTS = weights_feature(
    compat.ENGINE, "sglang.srt.model_loader.loader:initialize_dummy_weights", ("model",)
)
AUTOTUNING = autotuning_feature(
    compat.ENGINE, "sglang.srt.model_executor.runner.base_runner:BaseRunner.warmup"
)
REPORT = Feature(
    compat.ENGINE,
    "the start-up report",
    (
        Hook(
            f"{compat.ARGUMENTS}.pipeline:run_resolution_pipeline",
            ("server_args",),
            _announce,
            "checks the other hooks in the launcher",
        ),
        Hook(
            f"{compat.LAYERS}.quantization.fp8_utils:initialize_fp8_gemm_config",
            (),
            _announce,
            "checks the other hooks in each scheduler",
        ),
    ),
)


def _hand_over(hook: Hook, around: Callable[..., Any]) -> None:
    """Hook through SGLang's registry, which also reaches modules that have imported the name."""
    compat.HookRegistry.register(hook.target.replace(":", "."), around, compat.HookType.AROUND)


installer = Installer(log_once, lambda: settings.is_on(settings.PLUGIN), _hand_over)
