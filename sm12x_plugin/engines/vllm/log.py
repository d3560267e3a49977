"""The plugin's lines in vLLM's log."""

import functools
import logging

# vLLM configures only the loggers under its own name.
_logger = logging.getLogger("vllm.sm12x_plugin")


@functools.cache
def log_once(level: int, message: str) -> None:
    """Once a process. vLLM's own helper speaks for the first rank alone, and ranks can differ."""
    _logger.log(level, "sm12x: %s", message, stacklevel=2)
