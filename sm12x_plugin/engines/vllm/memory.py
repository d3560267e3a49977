"""Lets a model start whose longest context does not fit beside its weights."""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.log import log_once

# What --max-model-len auto leaves in the config.
_AUTO = -1


def _fit_context(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Otherwise vLLM stops once the weights have loaded. A context that fits stays whole."""
    config = original(self, *args, **kwargs)
    is_default = config.model_config.original_max_model_len is None
    if is_default and compat.current_platform.is_device_capability_family(120):
        config.model_config.original_max_model_len = _AUTO
        log_once(logging.INFO, "--max-model-len is auto: as long as the KV cache can hold")
    return config


FEATURE = Feature(
    compat.ENGINE,
    "a context that fits the KV cache",
    (
        Hook(
            compat.CREATE_CONFIG,
            ("self",),
            _fit_context,
            "the default context may not fit, which shows only after the weights load",
        ),
    ),
    needs=tuple(compat.MEMORY),
)
