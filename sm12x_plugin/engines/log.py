"""The plugin's lines in an engine's log."""

import functools
import logging
from collections.abc import Callable

Log = Callable[[int, str], None]


def once_a_process(logger_name: str) -> Log:
    """The engines' own helpers speak for the first rank alone, and ranks can differ."""
    logger = logging.getLogger(logger_name)

    @functools.cache
    def log_once(level: int, message: str) -> None:
        logger.log(level, "sm12x: %s", message, stacklevel=2)

    return log_once
