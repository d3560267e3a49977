"""The SGLang plugin."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sm12x_plugin.engines.hooks import Hook


def register() -> None:
    """The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes.

    In the launcher it runs before flags are parsed. So the hooks always go in, and each asks
    when it is called whether the plugin is enabled.
    """
    from sm12x_plugin.engines.sglang import registry

    for hook in all_hooks():
        registry.register(hook)


def all_hooks() -> list["Hook"]:
    from sm12x_plugin.engines.sglang import mx_loading, resolution, selection, switch

    return [*switch.HOOKS, *selection.HOOKS, *mx_loading.HOOKS, *resolution.HOOKS]
