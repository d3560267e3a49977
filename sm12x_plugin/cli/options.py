"""Arguments that several commands take."""

import argparse
import re
from collections.abc import Callable

MODEL_HELP = "a folder, a config.json or a Hugging Face name"


def number_up_to(most: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,9}", value) and 1 <= int(value) <= most):
            raise argparse.ArgumentTypeError(f"{value!r} is not a number from 1 to {most}")
        return int(value)

    return parse


def add_ranks(parser: argparse.ArgumentParser, default: int | None) -> None:
    otherwise = default or "1, or a preset's own"
    summary = f"the tensor parallel size (default {otherwise})"
    parser.add_argument("--tp", type=number_up_to(4096), default=default, metavar="N", help=summary)
