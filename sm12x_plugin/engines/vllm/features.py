"""All that the plugin adds to vLLM."""

import logging

from sm12x_plugin.core import settings, toolkit
from sm12x_plugin.engines import shared_memory
from sm12x_plugin.engines.enable import refuse_if_required
from sm12x_plugin.engines.vllm import comm, compat, config, enable, gates, hooks
from sm12x_plugin.engines.vllm.compat import log_once

_ON_CUDA = (
    *hooks.FEATURES,
    enable.AUTOTUNING,
    enable.RESULTS,
    enable.METRICS,
    enable.WEIGHTS,
    *gates.FEATURES,
    shared_memory.feature(compat.ENGINE),
    config.E5M2,
    config.SPARK,
    config.TOOLKIT,
    config.CONTEXT,
    config.WEIGHT_CACHE,
    comm.CHECK,
    comm.INT8,
    comm.INDEXER_SPLIT,
)
ALL = (enable.FLAG, enable.SETTINGS, *_ON_CUDA)


def install() -> None:
    """Install every feature. This runs before flags are parsed, or a worker has its config."""
    if missing := next((name for name in compat.BASICS if not compat.ENGINE.has(name)), None):
        log_once(logging.WARNING, f"the plugin is off, because this vLLM has no {missing}")
        refuse_if_required(f"this vLLM has no {missing}")
        return
    if settings.is_on(settings.PLUGIN):
        toolkit.use_wheels()
    enable.installer.install(enable.FLAG, always=True)
    enable.installer.install(enable.SETTINGS, always=True)
    if compat.current_platform.is_cuda():
        for feature in _ON_CUDA:
            enable.installer.install(feature)
