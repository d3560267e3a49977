"""The report as Markdown, which reads well in a terminal too."""

import collections
import shlex
from collections.abc import Iterator

from sm12x_plugin.bench.compare.run import Report
from sm12x_plugin.core import secrets
from sm12x_plugin.core.text import markdown_table

_SIDES = {"stock": "Without the plugin", "plugin": "With it"}


def summary(report: Report) -> str:
    return "\n".join([*_speeds(report), *_accuracy(report), *_problems(report)])


def render(report: Report) -> str:
    cards = collections.Counter("{name}, driver {driver}".format_map(c) for c in report["cards"])
    variables = [f"{name}={shlex.quote(value)}" for name, value in report["variables"].items()]
    lines = [
        "# sm12x compare",
        "",
        *(f"- {count} x {card}" for card, count in cards.items()),
        "- " + ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        *_block([" ".join([*variables, secrets.join(report["command"])])]),
        "",
        summary(report),
        "",
        "The plugin's log:",
        *_block(report["plugin"]["log"]),
    ]
    return "\n".join(lines) + "\n"


def _speeds(report: Report) -> list[str]:
    loads = [report[side]["loads"] for side in _SIDES]
    rows = []
    for name, load in (loads[0] | loads[1]).items():
        rates = [side[name]["tokens_per_second"] if name in side else None for side in loads]
        cells = [
            "{median:.0f} ({least:.0f} to {most:.0f})".format_map(r) if r else "" for r in rates
        ]
        ratio = f"{rates[1]['median'] / rates[0]['median']:.2f}x" if rates[0] and rates[1] else ""
        title = f"prefill, {load['prompt_tokens']} tokens" if name == "prefill" else name
        rows.append([title, *cells, ratio])
    return markdown_table(["Tokens a second: median (range)", *_SIDES.values(), "Ratio"], rows)


def _accuracy(report: Report) -> Iterator[str]:
    if found := report["log_probabilities"]:
        yield (
            "\nOn {tokens} tokens of fixed text, log-probabilities differ by {mean_difference:.4f} "
            "on average and {largest_difference:.3f} at most.\nTheir mean is {stock_mean:.4f} "
            "without the plugin and {plugin_mean:.4f} with it; higher is better."
        ).format_map(found)


def _problems(report: Report) -> Iterator[str]:
    for side, title in _SIDES.items():
        if problem := report[side]["problem"]:
            first, *log = problem.splitlines()
            yield from ("", f"**{title}:** {first}", *_block(log))


def _block(lines: list[str]) -> list[str]:
    """Return a block of code. It is indented, as a log may hold any fence."""
    return ["", *(f"    {line}" for text in lines for line in text.splitlines())]
