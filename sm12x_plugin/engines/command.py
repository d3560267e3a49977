"""What both engines' serve commands share. Each engine's command.py has its own spellings."""

import argparse
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from sm12x_plugin.policy.deployment import Launch

# Stands for the first node's address, where the user has given none.
HEAD = "FIRST_NODE_IP"

_SUFFIXES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class Asked(NamedTuple):
    """A user's own command."""

    model: str
    revision: str | None
    launch: Launch


class Extra(NamedTuple):
    """Flags that a server starts without, and is better with."""

    purpose: str
    words: tuple[str, ...]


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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _count(value: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,3}", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not a number from 1 to 9999")
    return int(value)


def _fraction(value: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", value) and 0 < float(value) <= 1):
        raise argparse.ArgumentTypeError(f"{value!r} is not a fraction above 0 and up to 1")
    return float(value)


def _tokens(value: str) -> int | None:
    if value in ("auto", "-1"):
        return None
    if not (found := re.fullmatch(r"([1-9][0-9]{0,11}(?:\.[0-9]+)?)([kKmM]?)", value)):
        raise argparse.ArgumentTypeError(f"{value!r} is not a number of tokens")
    return int(float(found[1]) * _SUFFIXES[found[2]])


_TYPES: dict[str, Callable[[str], Any]] = dict.fromkeys(
    ("ranks", "stages", "expert_groups", "nodes"), _count
) | {"fraction": _fraction, "context": _tokens}


def take(
    words: Sequence[str], valued: Mapping[str, str], switches: Mapping[str, str]
) -> dict[str, Any]:
    """The values of these flags, by field, and the other words as "rest". Raises ValueError."""
    if words and not words[0].startswith("-"):
        words = ["--model", *words]
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    valued = {"revision": "--revision", "plugin": "--plugin", **valued}
    for field, flags in {**valued, **switches}.items():
        names = {spelling for flag in flags.split() for spelling in _spellings(flag)}
        if field in switches:
            parser.add_argument(*sorted(names), dest=field, action="store_true")
        else:
            parser.add_argument(*sorted(names), dest=field, type=_TYPES.get(field, str))
    found, rest = parser.parse_known_args(words)
    return vars(found) | {"rest": tuple(rest)}


def _spellings(flag: str) -> tuple[str, str]:
    return flag, flag[:2] + flag[2:].replace("-", "_")


def asked(found: Mapping[str, Any]) -> Asked:
    """Raises ValueError."""
    launch = Launch(**{field: found[field] for field in Launch._fields if field in found})
    if "model" not in found:
        raise ValueError("it names no model right after serve")
    if found.get("plugin", "sm12x") != "sm12x":
        raise ValueError(f"--plugin is {found['plugin']!r}; expected sm12x")
    if launch.ranks % launch.expert_groups or launch.cards % launch.nodes:
        raise ValueError("its expert-parallel size or its nodes do not divide its ranks")
    return Asked(
        found["model"], found.get("revision"), launch._replace(has_plugin="plugin" in found)
    )


def spell(launch: Launch, valued: Mapping[str, str], *fields: str) -> Iterator[str]:
    """The flags for those of these fields that are not at their defaults."""
    for field in fields:
        if (value := getattr(launch, field)) != Launch._field_defaults[field]:
            yield from (valued[field].split()[0], str(value))
