"""All that the plugin adds to SGLang."""

from sm12x_plugin.core import settings, toolkit
from sm12x_plugin.engines import shared_memory
from sm12x_plugin.engines.sglang import (
    attention,
    comm,
    compat,
    config,
    enable,
    gates,
    hooks,
    memory,
)
from sm12x_plugin.engines.sglang.enable import installer

ALL = (
    enable.FLAG,
    enable.REPORT,
    enable.AUTOTUNING,
    enable.RESULTS,
    enable.WEIGHTS,
    *hooks.FEATURES,
    gates.FEATURE,
    shared_memory.feature(compat.ENGINE),
    config.FEATURE,
    attention.FEATURE,
    memory.SPARK,
    memory.ROOM,
    comm.CHECK,
    comm.INT8,
    comm.INDEXER_SPLIT,
)


def install() -> None:
    """Install every feature. In the launcher, this runs before flags are parsed."""
    for feature in ALL:
        installer.install(feature, always=feature is enable.FLAG)
    # Last, as SGLang would swallow the error for a bad value and go on without the hooks.
    if settings.is_on(settings.PLUGIN):
        toolkit.use_wheels()
