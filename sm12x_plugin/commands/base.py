"""An engine's command line, as doctor and `compare` read and write it."""

import argparse
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.engines.base import Engine

# Stands for the first node's address, where the user has given none.
HEAD = "FIRST_NODE_IP"
# Only this machine can reach a server that listens there.
LOOPBACK = "127.0.0.1"

Words = tuple[str, ...]


class Cli(ABC):
    """How one engine spells its flags."""

    engine: Engine
    # Matches the words before a serve command's arguments.
    PROGRAM: re.Pattern[str]
    # The words before the model: as a user has them, and after `python -m`.
    SERVE: Words
    SERVER: Words
    # The variable that lists the plugins which may load.
    ALLOW_LIST: str
    # The flags for the tensor parallel size and for the share of a card's memory.
    TP_SIZE: str
    FRACTION: str
    SPARK_FRACTION: float
    # How far doctor may raise that share, and the words that fit the context to the KV cache.
    HIGHEST_FRACTION: float | None = None
    FITTED_CONTEXT: Words = ()
    FEWER_REQUESTS: Words
    # The flags that choose a drafter.
    SPECULATION: Words

    @abstractmethod
    def allows_plugin(self, allow_list: str) -> bool:
        """Return whether the engine loads the plugin with this value of ALLOW_LIST."""

    @abstractmethod
    def expert_parallelism(self, tp_size: int) -> Words:
        """Return the flags that spread the experts over the ranks."""

    @abstractmethod
    def on_node(self, node: int, nodes: int) -> Words:
        """Return the flags for one of several nodes."""

    @abstractmethod
    def parsers(self, family: str | None) -> tuple[Words, Words]:
        """Return the flags for a family's tool calls, and those for its reasoning."""

    @abstractmethod
    def speculation(self, model: Model) -> Words:
        """Return the flags for the checkpoint's own drafter, if it has one."""

    def offloading(self, model: Model) -> Words:
        """Return the flags that keep Engram's tables on the host, if that is not the default."""
        return ()


def flag_of(word: str) -> str | None:
    """Return the flag that a word is, with dashes and without its value or a dotted key."""
    return re.split("[=.]", word)[0].replace("_", "-") if re.match("--?[a-zA-Z]", word) else None


def why_refused(words: Sequence[str], reasons: Mapping[str, str]) -> str | None:
    """Return what to tell a user whose words hold one of the flags in `reasons`, or None."""
    flag = min(reasons.keys() & map(flag_of, words), default=None)
    return flag and f"leave out {flag}: {reasons[flag]}"


def value_of(words: Sequence[str], *spellings: str) -> str | None:
    """Return the last value of a flag, where the engine's own parser is not at hand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    underscored = (flag[:2] + flag[2:].replace("-", "_") for flag in spellings)
    parser.add_argument(*sorted({*spellings, *underscored}), dest="value", nargs="?")
    return parser.parse_known_args(words)[0].value
