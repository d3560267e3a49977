"""Arguments that several commands take."""

import argparse
import re
from collections.abc import Callable

MODEL_HELP = "a folder, a config.json or a Hugging Face name or address"
MOST_RANKS = 4096


def number_up_to(most: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,9}", value) and 1 <= int(value) <= most):
            raise argparse.ArgumentTypeError(f"{value!r} is not a number from 1 to {most}")
        return int(value)

    return parse


def add_ranks(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        *("--tp", "-tp", "--tp-size", "--tensor-parallel-size"),
        type=number_up_to(MOST_RANKS),
        metavar="N",
        help=f"the tensor parallel size (default {default})",
    )
