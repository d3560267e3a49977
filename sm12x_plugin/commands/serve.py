"""Reads a user's serve command, and writes one out with its secrets hidden."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from sm12x_plugin.commands.base import Cli, Words, flag_of, value_of
from sm12x_plugin.commands.sglang import CLI as SGLANG
from sm12x_plugin.commands.vllm import CLI as VLLM
from sm12x_plugin.core import secrets

CLIS = VLLM, SGLANG


class Command(NamedTuple):
    """A serve command, in the parts that doctor changes."""

    cli: Cli
    program: Words
    arguments: Words
    variables: tuple[tuple[str, str], ...] = ()
    # Doctor has spread it over this many nodes, each of which gets its own flags.
    nodes: int = 1

    @property
    def model(self) -> str | None:
        """The model, if it comes first or has a flag. Only the engine's parser knows every way."""
        first = self.arguments[0] if self.arguments else "--model"
        return value_of(self.arguments, "--model", "--model-path") if flag_of(first) else first

    def plus(self, *words: str) -> "Command":
        return self._replace(arguments=(*self.arguments, *words))

    def without(self, *flags: str) -> "Command":
        """Leave out these flags and their values, however they are spelt or abbreviated."""
        kept, is_dropped = [], False
        for word in self.arguments:
            if flag := flag_of(word):
                is_long = flag.startswith("--")
                is_dropped = any(f == flag or (is_long and f.startswith(flag)) for f in flags)
            kept += [word] * (not is_dropped)
            is_dropped = is_dropped and bool(flag) and "=" not in word
        return self._replace(arguments=tuple(kept))

    def setting(self, flag: str, value: object) -> "Command":
        return self.without(flag).plus(flag, str(value))

    def on_node(self, node: int) -> Words:
        """Return that node's arguments."""
        return *self.arguments, *(self.cli.on_node(node, self.nodes) if self.nodes > 1 else ())

    def lines(self, known: secrets.Secrets | None = None) -> list[str]:
        """Return each node's command, quoted for a shell and with references for its secrets."""
        prefix = secrets.Secrets().hide_variables(dict(self.variables))
        start = [*["env"] * bool(prefix), *prefix, *self.program]
        known = known or secrets.Secrets()
        nodes = (known.hide_flags(self.on_node(n)) for n in range(self.nodes))
        return [secrets.join([*start, *words]) for words in nodes]


def read(words: Sequence[str]) -> Command:
    """Read a command's words, or all of it as one. Variables may come first. Raises ValueError."""
    if len(words) == 1:
        words = shlex.split(re.sub(r"\\\r?\n", "", words[0]))
    prefix = list(itertools.takewhile(re.compile(r"env$|[A-Za-z_]\w*=").match, words))
    variables = tuple(word.partition("=")[::2] for word in prefix if word != "env")
    program, *rest = words[len(prefix) :] or [""]
    for cli, length in itertools.product(CLIS, (1, 2)):
        if cli.PROGRAM.fullmatch(" ".join([os.path.basename(program), *rest[:length]])):
            return Command(cli, (program, *rest[:length]), tuple(rest[length:]), variables)
    raise ValueError("it begins with neither vllm serve nor sglang serve")
