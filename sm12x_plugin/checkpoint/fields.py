"""Typed look-up in a config that a user supplied, with an error that names the field."""

import reprlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

_LARGEST_COUNT = 2**31
_LONGEST_TEXT = 10_000


class CheckpointError(ValueError):
    """Says in one line, fit to show as it is, why a checkpoint cannot be read."""


class Fields:
    """Reads several JSON objects as one: the first with a value that is not null wins."""

    def __init__(self, *objects: Mapping[str, Any]) -> None:
        self._objects = objects

    def __add__(self, fallback: "Fields") -> "Fields":
        return Fields(*self._objects, *fallback._objects)

    def __bool__(self) -> bool:
        return any(self._objects)

    def __iter__(self) -> Iterator[str]:
        return iter(ChainMap(*map(dict, self._objects)))

    def get(self, name: str) -> Any:
        return self._find((name,))[1]

    def text(self, *names: str) -> str | None:
        name, value = self._find(names)
        _expect(value is None or _is_text(value), name, value, "a short line of text")
        return value

    def texts(self, name: str) -> list[str]:
        values = self.get(name) or []
        are_texts = isinstance(values, list) and all(map(_is_text, values))
        _expect(are_texts, name, values, "a list of short lines of text")
        return values

    def count(self, *names: str) -> int | None:
        """Return a count, or the largest if each layer has one. Zero counts as absent."""
        name, value = self._find(names)
        if value is None:
            return None
        values = value if isinstance(value, list) and value else [value]
        _expect(all(map(_is_count, values)), name, value, "a whole number")
        return max(values) or None

    def number(self, name: str) -> float | None:
        """Return a number. Zero counts as absent."""
        value = self.get(name)
        is_number = type(value) in (int, float) and 0 <= value < _LARGEST_COUNT
        _expect(value is None or is_number, name, value, "a positive number")
        return float(value) if value else None

    def pair(self, name: str) -> tuple[int, int] | None:
        value = self.get(name)
        if value is None:
            return None
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        _expect(is_pair and all(_is_count(n) and n for n in value), name, value, "two block sizes")
        return value[0], value[1]

    def section(self, *names: str) -> "Fields":
        name, value = self._find(names)
        _expect(value is None or isinstance(value, dict), name, value, "an object")
        return Fields(value or {})

    def sections(self) -> Iterator[tuple[str, "Fields"]]:
        return ((name, self.section(name)) for name in self)

    def _find(self, names: tuple[str, ...]) -> tuple[str, Any]:
        found = ((name, fields.get(name)) for name in names for fields in self._objects)
        return next((pair for pair in found if pair[1] is not None), (names[0], None))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_TEXT and value.isprintable()


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < _LARGEST_COUNT


def _expect(holds: bool, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise CheckpointError(f"{reprlib.repr(name)} is {reprlib.repr(value)}; expected {expected}")
