"""What both engines' commands share. Each engine's command.py has its own spellings."""

import argparse
import re
from collections.abc import Sequence
from typing import NamedTuple

# Stands for the first node's address, where the user has given none.
HEAD = "FIRST_NODE_IP"
# Only this machine can reach a server that listens there.
LOOPBACK = "127.0.0.1"

Words = tuple[str, ...]


class Load(NamedTuple):
    """For a benchmark client: waves of requests that come at once, and each one's tokens."""

    requests: int
    waves: int
    prompt: int
    output: int
    seed: int = 0

    def flags(self) -> list[str]:
        """Those that both engines' clients spell alike."""
        values = {
            "max-concurrency": self.requests,
            "num-prompts": self.requests * self.waves,
            "random-input-len": self.prompt,
            "random-output-len": self.output,
            "seed": self.seed,
        }
        return [f"--{flag}={value}" for flag, value in values.items()]


def flag_of(word: str) -> str | None:
    """Return the flag that a word is, with dashes and without its value or a dotted key."""
    return re.split("[=.]", word)[0].replace("_", "-") if re.match("--?[a-zA-Z]", word) else None


def value_of(words: Sequence[str], *spellings: str) -> str | None:
    """Return the last value of a flag, where the engine's own parser is not at hand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    underscored = (flag[:2] + flag[2:].replace("-", "_") for flag in spellings)
    parser.add_argument(*sorted({*spellings, *underscored}), dest="value", nargs="?")
    return parser.parse_known_args(words)[0].value
