"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, which child processes inherit."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.core import settings, toolkit
from sm12x_plugin.engines.enable import autotuning_feature, flag_feature, results_feature
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.installer import Installer
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.policy.options import Options


def _announce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    Options.from_environment()  # A bad value is to stop the launcher, not a scheduler.
    log_once(logging.INFO, f"plugin {__version__} is enabled")
    installer.report()
    toolkit.report(log_once)
    return original(*args, **kwargs)


FLAG = flag_feature(compat.ENGINE, "sglang.srt.server_args:ServerArgs.add_cli_args")
RESULTS = results_feature(compat.ENGINE, "sglang.srt.managers.scheduler:Scheduler.get_init_info")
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
