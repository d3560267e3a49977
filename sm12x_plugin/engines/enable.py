"""`--plugin sm12x`, for either engine's parser."""

import argparse
import logging
import os
from typing import Any

from sm12x_plugin.core import settings
from sm12x_plugin.engines import toolkit
from sm12x_plugin.engines.contract import Log

NAME = "sm12x"


class _Enable(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        # The engines drop arguments that they do not know, but their processes inherit this.
        os.environ[settings.PLUGIN] = "1"
        toolkit.use_wheels()  # Now, as the engines keep their first answer.
        setattr(namespace, self.dest, values)


def add_to(parser: argparse.ArgumentParser, log: Log) -> None:
    try:
        parser.add_argument(
            "--plugin",
            action=_Enable,
            choices=[NAME],
            help="Enable sm12x-plugin: FP8 kernels for sm_120 and sm_121, and capability gates.",
        )
    except argparse.ArgumentError:
        log(logging.WARNING, f"--plugin is already taken; enable with {settings.PLUGIN}=1")
