"""The vLLM plugin."""


def register() -> None:
    """Install the plugin. vLLM calls this entry point in each of its processes."""
    from sm12x_plugin.engines.vllm import features

    features.install()
