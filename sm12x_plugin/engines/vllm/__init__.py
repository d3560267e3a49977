"""The vLLM plugin."""


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    from sm12x_plugin.engines.vllm import features

    features.install()
