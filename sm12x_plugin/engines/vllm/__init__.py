"""The vLLM plugin."""


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes.

    It runs before flags are parsed, and in a worker before the config arrives. So the hooks
    always go in, and each asks when it is called whether the plugin is enabled.
    """
    from sm12x_plugin.engines.vllm import selection, switch

    switch.install(selection.install())
