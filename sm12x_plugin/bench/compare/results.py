"""What is measured of a server, its file for a later comparison, and the verdict on two of them."""

import math
import statistics
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from sm12x_plugin.core import json_file

FILE_VERSION = 1
# With fewer timed waves, winning them all could still be chance.
FEWEST_WAVES, MOST_WAVES = 6, 100
# Waves do not show how much a server's speed changes when it is started again.
LEAST_DIFFERENCE = 0.02
_MOST_CHANCE = 0.05

Count = Annotated[int, msgspec.Meta(gt=0, le=2**24)]
Rate = Annotated[float, msgspec.Meta(ge=1e-9, le=1e12)]


class Load(msgspec.Struct, frozen=True):
    """Requests that come at once, and each one's tokens. With one token out, it is a prefill."""

    requests: Count
    prompt_tokens: Count
    output_tokens: Count


class Timed(Load, frozen=True):
    """A load as it ran, which is shorter than was asked if the server's context is."""

    asked: Load
    # Each timed wave's tokens a second.
    waves: Annotated[list[Rate], msgspec.Meta(min_length=FEWEST_WAVES, max_length=MOST_WAVES)]
    seconds_to_first_token: float
    # A request's tokens in a step, with its accepted drafts. None if the server counts no drafts.
    tokens_a_step: float | None

    @property
    def rate(self) -> float:
        return statistics.median(self.waves)


class Side(msgspec.Struct):
    """One server's results. If it has a `problem`, they are those from before that."""

    # Its address, or its command without secrets.
    source: str
    date: str
    # A digest of the text that the prompts were cut from.
    text: str
    model: str = ""
    # Of the machine, if the server was started on the one that measured it.
    cards: list[dict[str, str]] = []
    loads: dict[str, Timed] = {}
    # The log-probabilities of fixed texts.
    scores: list[float] = []
    # The plugin's lines in the server's log, or else in its metrics.
    log: list[str] = []
    problem: str | None = None


def save(side: Side, path: Path) -> None:
    content = {"version": FILE_VERSION, "server": side}
    path.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def read(path: Path) -> Side:
    """Read what `save` wrote. Raises OSError or ValueError."""
    content = json_file.read_object(path)
    if "server" not in content:
        raise ValueError("sm12x compare --save did not write it")
    if content.get("version") != FILE_VERSION:
        raise ValueError("another release of the plugin wrote it")
    return msgspec.convert(content["server"], Side)


def verdict(baseline: Timed, candidate: Timed) -> str:
    """Say whether the candidate is faster or slower than noise would explain.

    A wave has the same passages on both servers, so this is a sign test on the pairs of waves.
    """
    if any(getattr(baseline, size) != getattr(candidate, size) for size in Load.__struct_fields__):
        return "not comparable, as the lengths differ"
    pairs = list(zip(baseline.waves, candidate.waves, strict=False))
    ratio = candidate.rate / baseline.rate
    agreeing = sum(after > before if ratio > 1 else after < before for before, after in pairs)
    ways = sum(math.comb(len(pairs), count) for count in range(agreeing, len(pairs) + 1))
    if 2 * ways / 2 ** len(pairs) > _MOST_CHANCE or abs(ratio - 1) < LEAST_DIFFERENCE:
        return "within the noise"
    return "faster, beyond the noise" if ratio > 1 else "slower, beyond the noise"


class Comparison(NamedTuple):
    """The two servers. The JSON report calls them `stock` and `plugin`."""

    baseline: Side
    candidate: Side

    def verdicts(self) -> dict[str, str]:
        before, after = (side.loads for side in self)
        return {name: verdict(load, after[name]) for name, load in before.items() if name in after}

    def log_probabilities(self) -> dict[str, Any] | None:
        """Return how far the scores differ, if both servers gave them for the same tokens."""
        before, after = (side.scores for side in self)
        if not before or len(before) != len(after):
            return None
        differences = [abs(a - b) for a, b in zip(before, after, strict=True)]
        return {
            "tokens": len(differences),
            "mean_difference": statistics.fmean(differences),
            "largest_difference": max(differences),
            "stock_mean": statistics.fmean(before),
            "plugin_mean": statistics.fmean(after),
        }
