"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, which child processes inherit."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.common import settings
from sm12x_plugin.engines import flag, toolkit
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.engines.sglang.registry import installer
from sm12x_plugin.policy.ops import Options


def _add_flag(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(parser, *args, **kwargs)
    flag.add_to(parser, log_once)
    return result


def _announce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    Options.from_environment()  # A bad value is to stop the launcher, not a scheduler.
    log_once(logging.INFO, f"plugin {__version__} is enabled")
    installer.report()
    toolkit.report(log_once)
    return original(*args, **kwargs)


_FLAG = "sglang.srt.server_args:ServerArgs.add_cli_args"
FLAG = Feature(
    compat.ENGINE,
    f"--plugin, for which {settings.PLUGIN}=1 can stand in",
    (Hook(_FLAG, ("parser",), _add_flag, "adds --plugin"),),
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
