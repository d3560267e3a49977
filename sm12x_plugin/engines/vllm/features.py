"""All that the plugin adds to vLLM."""

import logging

from sm12x_plugin.core import settings
from sm12x_plugin.engines import shared_memory, toolkit
from sm12x_plugin.engines.vllm import (
    compat,
    config_rules,
    dense_selection,
    enable,
    gates,
    links,
    mhc_selection,
    mx_selection,
    nvfp4_selection,
    routing_gates,
    selection,
)
from sm12x_plugin.engines.vllm.compat import log_once

_ON_CUDA = (
    selection.EXPERTS,
    selection.LINEAR,
    dense_selection.MXFP8_LINEAR,
    dense_selection.PACKED_LINEAR,
    dense_selection.WO_A,
    mhc_selection.MHC,
    mx_selection.MXFP4,
    mx_selection.MXFP8,
    nvfp4_selection.EXPERTS,
    nvfp4_selection.MERGED,
    enable.AUTOTUNING,
    enable.RESULTS,
    *gates.FEATURES,
    *routing_gates.FEATURES,
    shared_memory.feature(compat.ENGINE, log_once),
    config_rules.E5M2,
    config_rules.SPARK,
    config_rules.TOOLKIT,
    config_rules.CONTEXT,
    config_rules.WEIGHT_CACHE,
    links.CHECK,
    links.INT8,
)
ALL = (enable.FLAG, enable.SETTINGS, *_ON_CUDA)


def install() -> None:
    """Runs before flags are parsed, and in a worker before the config arrives."""
    if missing := next((name for name in compat.BASICS if not compat.ENGINE.has(name)), None):
        log_once(logging.WARNING, f"the plugin is off, because this vLLM has no {missing}")
        return
    if settings.is_on(settings.PLUGIN):
        toolkit.use_wheels()
    enable.installer.install(enable.FLAG, always=True)
    enable.installer.install(enable.SETTINGS, always=True)
    if compat.current_platform.is_cuda():
        for feature in _ON_CUDA:
            enable.installer.install(feature)
