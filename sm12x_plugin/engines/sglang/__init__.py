"""The SGLang plugin."""


def register() -> None:
    """Install the plugin. SGLang calls this entry point in each of its processes."""
    from sm12x_plugin.engines.sglang import features

    features.install()
