"""The vLLM plugin."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sm12x_plugin.engines.hooks import Hook


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes.

    It runs before flags are parsed, and in a worker before the config arrives. So the hooks
    always go in, and each asks when it is called whether the plugin is enabled.
    """
    from vllm.platforms import current_platform

    from sm12x_plugin.engines import hooks, imports
    from sm12x_plugin.engines.vllm import gates, mx, selection, switch

    def install(loss: str, *together: "Hook") -> None:
        switch.note_moved_seam(loss, hooks.install(*together))

    def install_on_import(loss: str, hook: "Hook") -> None:
        # A module that has gone would be waited for in silence.
        switch.note_moved_seam(loss, hooks.status(hook).problem)
        imports.when_imported(hook.module, functools.partial(install, loss, hook))

    for loss, hook in switch.HOOKS.items():
        install(loss, hook)
    if current_platform.is_cuda():
        install("vLLM's own MoE kernels will run", *selection.hooks())
        install_on_import("vLLM's own linear kernels will run", selection.LINEAR)
        for hook in mx.HOOKS:
            install_on_import("vLLM's own kernels will run MX experts", hook)
        for hook in gates.HOOKS:
            install_on_import("a gate is missing", hook)


def all_hooks() -> list["Hook"]:
    from sm12x_plugin.engines.vllm import gates, mx, selection, switch

    return [*switch.HOOKS.values(), *selection.hooks(), selection.LINEAR, *mx.HOOKS, *gates.HOOKS]
