"""The report, for a terminal: the verdict, the command, and then the reasons."""

import collections
import itertools
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sm12x_plugin.commands.base import HEAD, LOOPBACK
from sm12x_plugin.doctor.report import Report
from sm12x_plugin.doctor.trap import STARTS, VERDICTS, Severity
from sm12x_plugin.policy import timings
from sm12x_plugin.policy.memory import GIB

_TITLES = {
    STARTS: ("it starts", "green"),
    VERDICTS[Severity.CHANGE]: ("it starts with these changes", "yellow"),
    VERDICTS[Severity.UNKNOWN]: ("it is not known whether it starts", "yellow"),
    VERDICTS[Severity.FATAL]: ("it cannot start", "red"),
}
_RULED_OUT = "kernels-ruled-out"
# Off a terminal nothing is wrapped, so that grep finds whole messages.
_UNWRAPPED = 100_000


class _Page:
    def __init__(self) -> None:
        width = None if sys.stdout.isatty() else _UNWRAPPED
        self._console = Console(width=width, markup=False, highlight=False, emoji=False)

    def line(self, text: str = "", style: str = "") -> None:
        """Print a line for the terminal to wrap, so that a command can be copied whole."""
        self._console.print(Text(text, style), soft_wrap=True)

    def rows(self, rows: Iterable[Sequence[str]]) -> None:
        table = Table.grid(padding=(0, 2))
        for row in rows:
            table.add_row(*(Text(cell, overflow="fold") for cell in row))
        with self._console.capture() as captured:
            self._console.print(Padding.indent(table, 2))
        for line in captured.get().splitlines():
            self.line(line.rstrip())

    def section(self, title: str, rows: Sequence[Sequence[str]], style: str = "") -> None:
        if rows:
            self.line(title, f"bold {style}")
            self.rows(rows)
            self.line()


def show(report: Report, verbose: bool) -> None:
    page = _Page()
    for package, engine in report["engines"].items():
        _engine(page, report, engine, report["versions"][package])
        if verbose:
            _internals(page, engine)
    if model := report["model"]:
        rows = [["dense", model["dense"]["format"]]]
        if moe := model["moe"]:
            shape = "{experts} experts, top-{top_k}, H = {hidden_size}, I = {intermediate_size}"
            rows.insert(0, ["moe", f"{moe['format']}; {shape.format_map(moe)}"])
        rows += [[layer["op"], layer["shape"]] for layer in model["other_layers"]]
        page.section("Model: {architecture} in {dtype}".format_map(model), rows)
    for tuning in report["tuning"]:
        rows = [[shape, "tuned"] for shape in tuning["shapes"]]
        for timing in tuning["timings"]:
            found = "{engine} {release}'s {kernel} was {speedup:.2f}x as fast".format_map(timing)
            rows.append(
                [timing["layer"], found + "; the next start times it again" * timing["due"]]
            )
        for fault in tuning["faults"]:
            rows.append([fault["layer"], "{variant} is avoided: {reason}".format_map(fault)])
        for race in tuning["failed_races"]:
            rows.append([race["layer"], "{engine}'s {backend} failed: {reason}".format_map(race)])
        page.section(f"Tuning in {tuning['file']}", rows)
        if kernels := [list(row.values()) for row in tuning["kernels"]]:
            page.section("Kernels by batch size", [list(timings.HEADINGS), *kernels])
    cards = collections.Counter(map(_card, report["cards"]))
    versions = [f"{name} {version}" for name, version in report["versions"].items() if version]
    page.line("Machine", "bold")
    page.rows([*([f"{n} x " * (n > 1) + card] for card, n in cards.items()), [", ".join(versions)]])


def _card(card: Report) -> str:
    memory = f"{card['memory_bytes'] / GIB:.1f} GiB" if card["memory_bytes"] else "memory not known"
    return f"{card['name']}, capability {card['capability']}, {memory}"


def _engine(page: _Page, report: Report, engine: Report, version: str | None) -> None:
    name, found = (
        f"{engine['name']} {version or '(not installed)'}",
        report["traps"] + engine["traps"],
    )

    def traps(*severities: Severity) -> list[list[str]]:
        """Return rows of problems, with a shared remedy once after the last that it mends."""
        chosen = (trap for severity in severities for trap in found if trap["severity"] == severity)
        rows = []
        for remedy, alike in itertools.groupby(chosen, lambda trap: trap["remedy"]):
            rows += [*([trap["name"], trap["problem"]] for trap in alike), ["", remedy]]
        return rows

    title, colour = _TITLES.get(engine["verdict"], ("name a model for a verdict", ""))
    ranks = report["model"] and report["model"]["tensor_parallel_size"]
    page.line(f"{name}: {title}" + f", at TP {ranks}" * bool(ranks), f"bold {colour}")
    ruled_out = [["{problem} {remedy}".format_map(t)] for t in found if t["name"] == _RULED_OUT]
    found = [trap for trap in found if trap["name"] != _RULED_OUT]
    page.rows(ruled_out)
    page.rows(traps(*VERDICTS))
    page.line()
    _commands(page, engine["commands"])
    if engine["commands"]:
        gain = "{layer} layers on {with_plugin}, in place of {without_plugin}"
        changed = (row for row in engine["layers"] if row["with_plugin"] != row["without_plugin"])
        gains = [[gain.format_map(row)] for row in changed]
        removed = [trap for trap in found if trap["severity"] == Severity.REMOVED]
        gains += [["{problem} {remedy}".format_map(trap)] for trap in removed]
        nothing = [["nothing: the engine's own kernels run every layer"]]
        page.section("What the plugin gives this command", gains or nothing)
        columns = ["layer", "capability", "without_plugin", "with_plugin", "why"]
        layers = [[layer[column] for column in columns] for layer in engine["layers"]]
        page.section("Kernels", [[column.replace("_", " ") for column in columns], *layers])
    if engine["memory"]:
        page.section("Memory a card", _memory(engine["memory"]))
    off = [[f"{f['name']} is off", f["why_off"]] for f in engine["features"] if not f["on"]]
    if engine["commands"] and not engine["tensors_checked"]:
        off.append(["tensors", "Their names were not checked, for want of an index or shards."])
    page.section("Advice", off + traps(Severity.ADVICE))


def _commands(page: _Page, commands: Sequence[str]) -> None:
    for node, command in enumerate(commands):
        where = f", on node {node + 1} of {len(commands)}" * (len(commands) > 1)
        where += f" (put the first node's address for {HEAD})" * (HEAD in command)
        page.line(f"To serve it{where}", "bold")
        page.line(f"  {command}")
        page.line()
    if any(f"--host {LOOPBACK}" in command for command in commands):
        page.line("Only this machine can reach it. For others, use --host 0.0.0.0 and --api-key.")
        page.line()


def _memory(memory: Report) -> list[list[str]]:
    sizes = [(w["bytes"], f"{w['part']}, {w['format']}") for w in memory["weights"]]
    sizes.append((memory["weight_bytes"], "all weights"))
    sizes += [(memory["draft_bytes"], "speculative decoding")] * bool(memory["draft_bytes"])
    sizes += [(memory["host_bytes"], "in the host's memory")] * (memory["host_bytes"] > GIB / 100)
    if memory["cache_tokens"] is not None:
        holds = "{cache_tokens:,} tokens, and a context of up to {context_length:,}"
        sizes.append((memory["cache_bytes"], f"for the KV cache: {holds.format_map(memory)}"))
    return [[f"{size / GIB:6.2f} GiB", what] for size, what in sizes]


def _internals(page: _Page, engine: Report) -> None:
    page.section(
        "Settings", [[f"{s['variable']}={s['value']}", s["why"]] for s in engine["settings"]]
    )
    page.section("Features", [["on" if f["on"] else "off", f["name"]] for f in engine["features"]])
    page.section(
        "Hooks", [[hook["state"], hook["target"], hook["reason"]] for hook in engine["hooks"]]
    )
