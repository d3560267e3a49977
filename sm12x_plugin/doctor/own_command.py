"""A user's own serve command, as doctor takes it after `--`."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from sm12x_plugin.core.secrets import Secrets
from sm12x_plugin.doctor.report import ENGINES
from sm12x_plugin.engines.command import Asked


class OwnCommand(NamedTuple):
    engine: ModuleType
    # With references in place of its flags' secrets.
    asked: Asked


def read(words: Sequence[str]) -> OwnCommand:
    """Its words, or all of it as one. Variables may come first. Raises ValueError."""
    words = shlex.split(words[0]) if len(words) == 1 else words
    prefix = list(itertools.takewhile(re.compile(r"env$|[A-Za-z_]\w*=").match, words))
    variables = tuple(word.partition("=")[::2] for word in prefix if word != "env")
    program, *rest = words[len(prefix) :] or [""]
    for engine, length in itertools.product(ENGINES, (1, 2)):
        if engine.COMMAND.PROGRAM.fullmatch(" ".join([os.path.basename(program), *rest[:length]])):
            asked = engine.COMMAND.read(Secrets().hide_flags(rest[length:]))
            launch = asked.launch._replace(variables=variables)
            return OwnCommand(engine, asked._replace(launch=launch))
    raise ValueError("it begins with neither vllm serve nor sglang serve")
