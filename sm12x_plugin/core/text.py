"""Writes the plugin's log lines and tables."""

import functools
import logging
from collections.abc import Callable, Sequence

# Takes a level of `logging` and a message.
Log = Callable[[int, str], None]


def once_a_process(logger_name: str) -> Log:
    """Return a log that drops repeated lines. The engines' own speak for the first rank alone."""
    logger = logging.getLogger(logger_name)

    @functools.cache
    def log_once(level: int, message: str) -> None:
        logger.log(level, "sm12x: %s", message, stacklevel=2)

    return log_once


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a Markdown table whose columns line up in a terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    console = Console(width=100_000, markup=False, emoji=False, highlight=False)
    lines = ("".join(part.text for part in line) for line in console.render_lines(table, pad=False))
    return [line for line in lines if line.strip()]
