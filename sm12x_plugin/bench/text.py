"""The report as Markdown, which reads in a terminal and pastes into a bug report."""

from collections.abc import Iterator, Sequence

from sm12x_plugin.bench.report import Report
from sm12x_plugin.bench.workload import title
from sm12x_plugin.core.text import markdown_table


def render(report: Report) -> str:
    return "\n".join(_lines(report))


def heading(report: Report) -> str:
    card = "{name}, capability {capability}, {sms} SMs".format_map(report["card"])
    return f"{title(report['model'], report['tensor_parallel_size'])} on {card}"


def kind_of(table: Report) -> str:
    return table["format"] + (f", {table['routing']} routing" if table["routing"] else "")


def _lines(report: Report) -> Iterator[str]:
    bandwidth, rate = report["peaks"].values()
    products = f"{rate / 1e12:.0f} FP8 TFLOP/s in cuBLAS" if rate else "cuBLAS has no FP8 here"
    tokens = list(map(str, report["tokens"]))
    yield f"# {heading(report)}\n"
    yield "- " + ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    yield f"- The floor: memory reads {bandwidth / 1e12:.2f} TB/s; {products}"
    yield from (f"- Left out: {reason}" for reason in report["left_out"])
    for table in report["layers"]:
        yield f"\n## {table['role']}: {table['shape']}\n"
        yield f"{kind_of(table)}, {'tuned' if table['tuned'] else 'untuned'}.\n"
        rows = [
            [row["name"], *_cells(row["microseconds"]), f"{row['worst_error']:.1%}", row["kernel"]]
            for row in table["kernels"]
            if not row["problem"]
        ]
        if table["floor"]:
            taken = tokens[: len(table["floor"])]
            rows.append(["floor", *_cells(table["floor"]), "", ""])
            yield from markdown_table(["Microseconds, by tokens", *taken, "Error", "Kernel"], rows)
        if failed := [row for row in table["kernels"] if row["problem"]]:
            yield ""
            yield from (f"- {row['name']} was not timed: {row['problem']}" for row in failed)
    rows = [
        [mean["op"], kind_of(mean), mean["against"], str(mean["layers"])]
        + [f"{speedup:.2f}x" for speedup in mean["speedup"]]
        for mean in report["speedups"]
    ]
    if rows:
        yield "\n## The plugin's speed-up, as the geometric mean over layers\n"
        yield from markdown_table(["Op", "Format", "Against", "Layers", *tokens], rows)


def _cells(microseconds: Sequence[float]) -> list[str]:
    return [f"{time:.1f}" for time in microseconds]
