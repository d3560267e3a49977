"""Turning the plugin on: `--plugin sm12x` or SM12X_PLUGIN=1, which child processes inherit."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.engines import flag
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.sglang import all_hooks, registry
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.policy.ops import Options


def _add_flag(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(parser, *args, **kwargs)
    flag.add_to(parser, log_once)
    return result


def _announce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if Options.if_enabled() is not None:
        log_once(logging.INFO, f"plugin {__version__} is enabled")
        registry.report_hooks_that_did_not_take(*all_hooks())
    return original(*args, **kwargs)


HOOKS = (
    Hook(
        "sglang.srt.server_args:ServerArgs.add_cli_args",
        ("parser",),
        _add_flag,
        "adds --plugin",
    ),
    Hook(
        "sglang.srt.arg_groups.pipeline:run_resolution_pipeline",
        ("server_args",),
        _announce,
        "checks the other hooks in the launcher",
    ),
    Hook(
        "sglang.srt.layers.quantization.fp8_utils:initialize_fp8_gemm_config",
        (),
        _announce,
        "checks the other hooks in each scheduler",
    ),
)
