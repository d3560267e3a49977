"""Matches the names of layers against a config's list, which may have tens of thousands."""

import fnmatch
import functools
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import regex

from sm12x_plugin.checkpoint.fields import CheckpointError

_WILDCARD = re.compile(r"[*?[]")
SECONDS_A_MATCH = 1
_compiled = functools.lru_cache(maxsize=2**14)(regex.compile)


class SlowPatternError(CheckpointError):
    def __init__(self, pattern: str) -> None:
        super().__init__(
            f"the config's pattern {pattern[:200]!r} takes too long to match a layer's name; write "
            "it without one repetition inside another"
        )


def match(pattern: str, name: str) -> Any:
    """Match as `regex.match` does, but raise SlowPatternError rather than go on for hours."""
    try:
        return _compiled(pattern).match(name, timeout=SECONDS_A_MATCH)
    except TimeoutError:
        raise SlowPatternError(pattern) from None


def matches_regex(target: str, names: Iterable[str]) -> bool:
    """Return whether a target in compressed-tensors' "re:" form matches. Raises CheckpointError."""
    try:
        return target.startswith("re:") and any(match(target[3:], name) for name in names)
    except (regex.error, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"the target {reprlib.repr(target)} is not a pattern: {error}"
        ) from error


def owners(name: str) -> Iterator[str]:
    """Yield a layer's name, and then that of each module that holds it."""
    while name:
        yield name
        name = name.rpartition(".")[0]


class Patterns:
    """Matches layers against module names, ends of names, globs and regular expressions."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain: set[str] = set()
        self._starts: set[str] = set()
        self._regexes, globs = [], []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._regexes.append(pattern)
            elif not _WILDCARD.search(pattern):
                self._plain.add(pattern)
            elif pattern.endswith("*") and not _WILDCARD.search(pattern[:-1]):
                self._starts.add(pattern[:-1])
            else:
                globs.append(fnmatch.translate(pattern))
        self._regexes += [f"re:{'|'.join(globs)}"] if globs else []
        self._lengths = set(map(len, self._starts))

    def match(self, names: tuple[str, ...]) -> bool:
        return any(map(self._lists, names)) or any(matches_regex(r, names) for r in self._regexes)

    def _lists(self, name: str) -> bool:
        if any(name[:length] in self._starts for length in self._lengths):
            return True
        parts = name.split(".")
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        return bool(self._plain) and not self._plain.isdisjoint([*owners(name), *parts, *ends])
