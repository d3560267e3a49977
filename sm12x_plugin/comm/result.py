"""What a check of the links found, and where it is kept."""

import contextlib
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sm12x_plugin.comm import topology
from sm12x_plugin.core import cache, json_file, settings

SCHEMA_VERSION = 1
# Peer-to-peer works; the driver does not offer it; it fails; the all-reduce fails without it too.
SOUND, ABSENT, BROKEN, UNUSABLE = "sound", "absent", "broken", "unusable"
# Both engines' own all-reduce kernels read other cards' memory, whatever NCCL is told.
NO_CUSTOM_ALL_REDUCE = "--disable-custom-all-reduce"


class Links(msgspec.Struct, frozen=True):
    """The result of one check."""

    verdict: str
    # A `Slot`'s fields, and CUDA's `index`.
    cards: list[dict[str, Any]]
    # From a row's card to a column's, in GB/s. None where no direct copy was seen to work.
    copies: list[list[float | None]]
    problems: list[str]
    # The settings with which the all-reduce worked, and how fast it was.
    variables: dict[str, str]
    flags: list[str]
    small_microseconds: float | None = None
    large_gigabytes_per_second: float | None = None

    @property
    def indices(self) -> list[int]:
        return [card["index"] for card in self.cards]

    @property
    def identities(self) -> set[object]:
        return {card.get("uuid", card["index"]) for card in self.cards}

    @property
    def summary(self) -> str:
        return {
            SOUND: "Peer-to-peer copies between the cards work",
            ABSENT: "The driver offers no peer-to-peer copies between some of the cards",
            BROKEN: "Peer-to-peer copies between the cards fail",
            UNUSABLE: "An all-reduce between the cards fails, even without peer-to-peer copies",
        }[self.verdict] + "".join(f" ({problem})" for problem in self.problems[:1])

    @property
    def remedy(self) -> str:
        words = (f"{name}={shlex.quote(value)}" for name, value in self.variables.items())
        return f"set {' '.join(words)} and pass {shlex.join(self.flags)}"

    def as_json(self) -> str:
        return json.dumps({"schema_version": SCHEMA_VERSION, **msgspec.to_builtins(self)}, indent=2)


def folder() -> Path:
    """Return the folder for these cards, slots and driver. Raises OSError."""
    return settings.cache_folder() / "links" / topology.fingerprint(topology.slots())


def save(links: Links, where: Path) -> None:
    """Store a result, unless nothing worked: the cause of that may lie outside the links."""
    # Any result for two of the same cards may no longer hold, whichever numbers they had in it.
    for file, earlier in _stored(where.parent, "*/*.json").items():
        if links.verdict != earlier.verdict and len(links.identities & earlier.identities) > 1:
            file.unlink(missing_ok=True)
    if links.verdict != UNUSABLE:
        cache.write(where / f"{'-'.join(map(str, links.indices))}.json", links.as_json())


def find(indices: Sequence[int], where: Path) -> Links | None:
    """Return the stored result for these cards, or a sound one for a group that includes them."""
    for links in _stored(where).values():
        has_all = set(indices) <= set(links.indices)
        if has_all and (links.verdict == SOUND or len(indices) == len(links.indices)):
            return links
    return None


def _stored(where: Path, pattern: str = "*.json") -> dict[Path, Links]:
    """Read the stored results. A damaged file counts as none, as the check can be run again."""
    found = {}
    for file in sorted(where.glob(pattern)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            links = msgspec.convert(json_file.read_object(file), Links)
            if links.identities and set(links.indices) and links.summary:
                found[file] = links
    return found
