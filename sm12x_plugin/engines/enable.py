"""`--plugin sm12x`, for either engine's parser."""

import argparse
import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from sm12x_plugin.core import settings
from sm12x_plugin.engines import source, toolkit
from sm12x_plugin.engines.contract import Engine, Log
from sm12x_plugin.engines.feature import Feature, Hook

NAME = "sm12x"


class _Enable(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        # The engines drop arguments that they do not know, but their processes inherit this.
        os.environ[settings.PLUGIN] = "1"
        toolkit.use_wheels()  # Now, as the engines keep their first answer.
        setattr(namespace, self.dest, values)


def flag_feature(engine: Engine, target: str, log: Log) -> Feature:
    """`target` adds the engine's own flags to a parser."""

    def add_flag(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(parser, *args, **kwargs)
        summary = "Enable sm12x-plugin: FP8 kernels for sm_120 and sm_121, and capability gates."
        try:
            parser.add_argument("--plugin", action=_Enable, choices=[NAME], help=summary)
        except argparse.ArgumentError:
            log(logging.WARNING, f"--plugin is already taken; enable with {settings.PLUGIN}=1")
        return result

    name = f"--plugin, for which {settings.PLUGIN}=1 can stand in"
    return Feature(engine, name, (Hook(target, ("parser",), add_flag, "adds --plugin"),))


def results_feature(engine: Engine, target: str, log: Log) -> Feature:
    """`target` is a method that a worker has run once it is warm."""

    def show_afterwards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from sm12x_plugin.engines.chooser import end_the_start
        from sm12x_plugin.engines.race import results

        value = original(*args, **kwargs)
        end_the_start()
        results.show(log)
        return value

    hook = Hook(target, ("self",), show_afterwards, "logs each layer's kernel by batch size")
    return Feature(engine, "the table of kernels", (hook,))


def merged_nvfp4_feature(engine: Engine, products: Mapping[str, str], newer: str = "") -> Feature:
    """`products` has each class that loads NVFP4 dense layers, and its forward function's name.

    Older releases lack the class `newer`. If any other is missing, the feature is off and says so.
    """

    def is_needed(method: str) -> bool:
        return method != newer or source.has(method)

    def process(product: str, original: Callable[..., None], self: Any, layer: Any) -> None:
        from sm12x_plugin.engines import merged_nvfp4

        merged_nvfp4.process(original, self, layer, product)

    hooks = tuple(
        Hook(
            f"{method}.process_weights_after_loading",
            ("self", "layer"),
            functools.partial(process, product),
            "all parts of a merged NVFP4 layer get one global scale",
            functools.partial(is_needed, method),
        )
        for method, product in products.items()
    )
    return Feature(engine, "each part's global scale in merged NVFP4 layers", hooks)


def autotuning_feature(engine: Engine, target: str) -> Feature:
    """`target` is the part of a worker's warm-up in which FlashInfer tunes its kernels."""

    def race_afterwards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        import torch

        from sm12x_plugin.engines.autotuning import postponed

        value = original(*args, **kwargs)
        postponed.is_over = True
        with torch.inference_mode():
            postponed.run()
        return value

    hook = Hook(target, (), race_afterwards, "FlashInfer's kernels race once they are tuned")
    return Feature(engine, "the race after FlashInfer's autotuning", (hook,))
