"""The report as a chart. Needs matplotlib."""

from matplotlib.figure import Figure

from sm12x_plugin.bench.report import Report
from sm12x_plugin.bench.text import heading, kind_of
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.runtime.launch import ceil_div

_MOST_COLUMNS = 4


def draw(report: Report) -> Figure:
    """Draw times over the floor, as the times themselves span three decades and hide the gaps."""
    tables, tokens = report["layers"], report["tokens"]
    columns = min(_MOST_COLUMNS, len(tables))
    rows = ceil_div(len(tables), columns)
    figure = Figure(figsize=(max(8, 4.2 * columns), 3.2 * rows + 0.8), layout="constrained")
    names = dict.fromkeys(row["name"] for table in tables for row in table["kernels"])
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    lines = {}
    for index, table in enumerate(tables, 1):
        axes = figure.add_subplot(rows, columns, index, xscale="log", xlabel="tokens")
        axes.set_title(f"{table['role']}\n{table['shape']}\n{kind_of(table)}", fontsize=9)
        for row in table["kernels"]:
            if not row["problem"]:
                name, times = row["name"], row["microseconds"]
                ratios = [time / least for time, least in zip(times, table["floor"], strict=True)]
                width = 2.5 if name == NAME else 1
                (lines[name],) = axes.plot(
                    tokens[: len(times)], ratios, ".-", color=colors[name], lw=width
                )
        axes.axhline(1, color="gray", linestyle=":")
        axes.set_xticks(tokens, map(str, tokens))
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
    figure.suptitle(heading(report), parse_math=False)
    figure.supylabel("time over the floor (lower is better)")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=_MOST_COLUMNS)
    return figure
