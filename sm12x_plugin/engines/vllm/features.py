"""All that the plugin adds to vLLM."""

import logging

from sm12x_plugin.common import settings
from sm12x_plugin.engines import toolkit
from sm12x_plugin.engines.vllm import (
    compat,
    compiler,
    gates,
    memory,
    mx,
    selection,
    switch,
    weight_cache,
)
from sm12x_plugin.engines.vllm.log import log_once

_ON_CUDA = (
    selection.EXPERTS,
    selection.LINEAR,
    mx.MXFP4,
    mx.MXFP8,
    *gates.FEATURES,
    compiler.FEATURE,
    memory.FEATURE,
    weight_cache.FEATURE,
)
ALL = (switch.FLAG, switch.SETTINGS, *_ON_CUDA)


def install() -> None:
    """Runs before flags are parsed, and in a worker before the config arrives."""
    if missing := next((name for name in compat.BASICS if not compat.ENGINE.has(name)), None):
        log_once(logging.WARNING, f"the plugin is off, because this vLLM has no {missing}")
        return
    if settings.is_on(settings.PLUGIN):
        toolkit.use_wheels()
    switch.installer.install(switch.FLAG, always=True)
    switch.installer.install(switch.SETTINGS, always=True)
    if compat.current_platform.is_cuda():
        for feature in _ON_CUDA:
            switch.installer.install(feature)
