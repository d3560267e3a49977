"""`--plugin sm12x`, for either engine's parser."""

import argparse
import logging
import os
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core import settings
from sm12x_plugin.engines import toolkit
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
        from sm12x_plugin.engines.race import results

        value = original(*args, **kwargs)
        results.show(log)
        return value

    hook = Hook(target, ("self",), show_afterwards, "logs each layer's kernel by batch size")
    return Feature(engine, "the table of kernels", (hook,))
