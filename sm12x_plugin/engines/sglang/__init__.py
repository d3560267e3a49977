"""The SGLang plugin."""


def register() -> None:
    """The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes."""
    from sm12x_plugin.engines.sglang import features

    features.install()
