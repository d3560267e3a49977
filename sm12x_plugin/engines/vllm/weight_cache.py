"""Keeps `--load-format ipc_cache` from mixing up weights laid out with and without the plugin."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.switch import current_options


def _mark_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """vLLM loads from disk if the daemon's key differs, and logs the field that does."""
    key, options = original(*args, **kwargs), current_options()
    marked = f"{key.vllm_version} with sm12x {__version__} {options}"
    return dataclasses.replace(key, vllm_version=marked)


FEATURE = Feature(
    compat.ENGINE,
    "the weight cache's key",
    tuple(
        Hook(
            f"{target}.from_model_config",
            ("cls",),
            _mark_key,
            "cached weights are used only if they were laid out under the same settings",
            releases=releases,
        )
        for target, releases in zip(
            compat.ENGINE.names["WeightCacheKey"].targets, (">=0.36", "<0.36"), strict=True
        )
    ),
    needs=("WeightCacheKey",),
)
