"""All that the plugin adds to SGLang."""

from sm12x_plugin.core import settings
from sm12x_plugin.engines import shared_memory, toolkit
from sm12x_plugin.engines.sglang import (
    attention,
    compat,
    config_rules,
    enable,
    gates,
    links,
    memory,
    nvfp4_selection,
    selection,
)
from sm12x_plugin.engines.sglang.enable import installer

ALL = (
    enable.FLAG,
    enable.REPORT,
    enable.AUTOTUNING,
    enable.RESULTS,
    selection.EXPERTS,
    selection.LINEAR,
    selection.MXFP8_LINEAR,
    selection.WO_A,
    selection.MX_EXPERTS,
    nvfp4_selection.EXPERTS,
    nvfp4_selection.LINEAR,
    # After that one, so that it is the outer of their hooks on one method.
    nvfp4_selection.MERGED,
    gates.FEATURE,
    shared_memory.feature(compat.ENGINE, compat.log_once),
    config_rules.FEATURE,
    attention.FEATURE,
    memory.SPARK,
    memory.ROOM,
    links.CHECK,
    links.INT8,
)


def install() -> None:
    """In the launcher, this runs before flags are parsed."""
    for feature in ALL:
        installer.install(feature, always=feature is enable.FLAG)
    # Last, as SGLang would swallow the error for a bad value and go on without the hooks.
    if settings.is_on(settings.PLUGIN):
        toolkit.use_wheels()
