"""Writes the report as Markdown, which reads well in a terminal too."""

import collections
import shlex
from collections.abc import Callable, Iterator, Mapping

from sm12x_plugin.bench.compare import run
from sm12x_plugin.bench.compare.measure import name_of
from sm12x_plugin.bench.compare.results import LEAST_DIFFERENCE, Comparison, Side, Timed
from sm12x_plugin.core.text import markdown_table

# By the role of a side, which is "baseline" or "candidate".
Sides = Mapping[str, Side]


def summary(sides: Sides) -> str:
    """Return the results and any problems."""
    both = Comparison(**sides) if len(sides) == 2 else None
    parts = [
        _speeds(sides, both),
        _table(sides, "Seconds to the first token", _first_token),
        _table(sides, "Tokens a step, with accepted drafts", _tokens_a_step),
        *([note] for note in (_notes(both) if both else ())),
        *_problems(sides),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def render(sides: Sides) -> str:
    """Return the whole report, with what each server was."""
    lines = ["# sm12x compare", "", summary(sides)]
    for role, side in sides.items():
        cards = collections.Counter(
            f"{c.get('name')}, driver {c.get('driver')}" for c in side.cards
        )
        facts = [side.source, f"model {side.model}, measured on {side.date}"]
        facts += [f"{count} x {card}" for card, count in cards.items()]
        lines += ["", f"## The {role}", *_block([*facts, *side.log])]
    machine = run.machine()
    facts = [", ".join(f"{name} {version}" for name, version in machine["versions"].items())]
    facts += [f"{name}={shlex.quote(value)}" for name, value in machine["variables"].items()]
    return "\n".join([*lines, "", "## Where this report was made", *_block(facts)]) + "\n"


def _rows(sides: Sides) -> Iterator[tuple[str, str, list[Timed | None]]]:
    """Yield each load's name, its title, and its result on each side."""
    for name in dict.fromkeys(name for side in sides.values() for name in side.loads):
        loads = [side.loads.get(name) for side in sides.values()]
        first = next(filter(None, loads))
        prefill = f"prefill, {first.prompt_tokens} tokens" + f" x {first.requests}" * (
            first.requests > 1
        )
        yield name, prefill if first.output_tokens == 1 else name_of(first.asked), loads


def _speeds(sides: Sides, both: Comparison | None) -> list[str]:
    rows, verdicts = [], both.verdicts() if both else {}
    for name, title, loads in _rows(sides):
        cells = [
            f"{t.rate:.0f} ({min(t.waves):.0f} to {max(t.waves):.0f})" if t else "" for t in loads
        ]
        if both and name in verdicts:
            ratio = both.candidate.loads[name].rate / both.baseline.loads[name].rate
            cells += [f"{ratio:.2f}x", verdicts[name]]
        rows.append([title, *cells])
    header = ["Tokens a second: median (range)", *map(str.title, sides)]
    header += ["Ratio", "The candidate is"] * bool(verdicts)
    return markdown_table(header, rows) if rows else []


def _table(sides: Sides, title: str, cell: Callable[[Timed], str]) -> list[str]:
    rows = [[name, *(cell(t) if t else "" for t in loads)] for _, name, loads in _rows(sides)]
    rows = [row for row in rows if any(row[1:])]
    return markdown_table([title, *map(str.title, sides)], rows) if rows else []


def _first_token(load: Timed) -> str:
    return f"{load.seconds_to_first_token:.3f}" * (load.output_tokens == 1)


def _tokens_a_step(load: Timed) -> str:
    return f"{load.tokens_a_step:.2f}" if load.tokens_a_step else ""


def _notes(both: Comparison) -> Iterator[str]:
    if both.verdicts():
        yield (
            f"A difference is beyond the noise if it is at least {LEAST_DIFFERENCE:.0%}, and the "
            "same server won too many waves for chance."
        )
    if both.baseline.text != both.candidate.text:
        yield "The servers were sent different text, which changes how many drafts are accepted."
    if found := both.log_probabilities():
        yield (
            "On {tokens} tokens of fixed text, log-probabilities differ by {mean_difference:.4f} "
            "on average and {largest_difference:.3f} at most.\nTheir mean is {stock_mean:.4f} "
            "for the baseline and {plugin_mean:.4f} for the candidate; higher is better."
        ).format_map(found)
    elif not any(side.problem for side in both):
        silent = [role for role, side in both._asdict().items() if not side.scores]
        why = f"the {' and the '.join(silent)} gave none" if silent else "the tokenizers differ"
        yield f"Log-probabilities were not compared, because {why}."


def _problems(sides: Sides) -> Iterator[list[str]]:
    for role, side in sides.items():
        if side.problem:
            yield [f"**The {role} failed:**", *_block([side.problem])]


def _block(texts: list[str]) -> list[str]:
    """Return a block of code. It is indented, as a log may hold any fence or escape code."""
    lines = (line for text in texts for line in text.splitlines())
    return ["", *("    " + "".join(c if c.isprintable() else " " for c in line) for line in lines)]
