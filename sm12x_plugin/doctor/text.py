"""The report, for a terminal."""

from collections.abc import Iterator, Sequence

from sm12x_plugin.doctor.report import Report


def render(report: Report) -> str:
    return "\n".join(_lines(report))


def _lines(report: Report) -> Iterator[str]:
    cards = [[f"{card['name']}, capability {card['capability']}"] for card in report["cards"]]
    yield from _section("Cards", cards or [["no NVIDIA GPU found; --gpu 12.0 asks about one"]])
    versions = [[name, version or "not found"] for name, version in report["versions"].items()]
    yield from _section("Versions", versions)
    if model := report["model"]:
        rows = [["dense", model["dense"]["format"]]]
        if moe := model["moe"]:
            shape = "{experts} experts, top-{top_k}, H = {hidden_size}, I = {intermediate_size}"
            rows.insert(0, ["moe", f"{moe['format']}; {shape.format_map(moe)}"])
        title = "Model: {architecture} in {dtype}, TP {tensor_parallel_size}".format_map(model)
        yield from _section(title, rows)
    for tuning in report["tuning"]:
        rows = [[shape, "tuned"] for shape in tuning["shapes"]]
        for timing in tuning["timings"]:
            found = "{engine} {release}'s {kernel} was {speedup:.2f}x as fast".format_map(timing)
            rows.append([timing["layer"], found + "; run sm12x tune again" * timing["due"]])
        yield from _section(f"Tuning in {tuning['file']}", rows)
    yield from _section("Traps", _traps(report["traps"]))
    for engine in report["engines"].values():
        yield from _engine(engine)


def _engine(engine: Report) -> Iterator[str]:
    name = engine["name"] if engine["installed"] else f"{engine['name']} (not installed)"
    features = [
        ["on" if feature["on"] else "off", feature["name"], feature["why_off"] or ""]
        for feature in engine["features"]
    ]
    yield from _section(f"{name} features", features)
    columns = ["layer", "capability", "without_plugin", "with_plugin", "why"]
    layers = [[layer[column] for column in columns] for layer in engine["layers"]]
    heading = [column.replace("_", " ") for column in columns]
    yield from _section(f"{name} kernels", [heading, *layers] if layers else [])
    settings = [[f"{s['variable']}={s['value']}", s["why"]] for s in engine["settings"]]
    yield from _section(f"{name} settings", settings)
    yield from _section(f"{name} traps", _traps(engine["traps"]))
    if engine["command"]:
        yield from _section(f"To serve it with {name}", [[engine["command"]]])


def _traps(traps: Sequence[Report]) -> list[list[str]]:
    return [[line] for trap in traps for line in (f"! {trap['problem']}", f"  {trap['remedy']}")]


def _section(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if not rows:
        return
    yield title
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()
    yield ""
