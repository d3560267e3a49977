"""All that the plugin adds to SGLang."""

from sm12x_plugin.common import settings
from sm12x_plugin.engines import toolkit
from sm12x_plugin.engines.sglang import attention, memory, mx_loading, resolution, selection, switch
from sm12x_plugin.engines.sglang.registry import installer

ALL = (
    switch.FLAG,
    switch.REPORT,
    selection.EXPERTS,
    selection.LINEAR,
    selection.WO_A,
    mx_loading.FEATURE,
    resolution.GATES,
    resolution.SWITCHES,
    attention.FEATURE,
    memory.FEATURE,
)


def install() -> None:
    """In the launcher, this runs before flags are parsed."""
    for feature in ALL:
        installer.install(feature, always=feature is switch.FLAG)
    # Last, as SGLang would swallow the error for a bad value and go on without the hooks.
    if settings.is_on(settings.PLUGIN):
        toolkit.use_wheels()
