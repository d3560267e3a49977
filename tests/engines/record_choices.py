"""Records the installed engine's own choices of kernel in the table that doctor reads.

python -m tests.engines.record_choices
"""

import collections
import csv
import importlib
import tempfile
from pathlib import Path

from sm12x_plugin.checkpoint import files
from sm12x_plugin.engines import choices
from tests.conftest import ENGINES
from tests.formats import CHANGES, RARER, write_format

CARDS = {
    "vllm": ["7.5", "8.0", "8.9", "9.0", "10.0", "12.0", "12.1"],
    "sglang": ["8.0", "8.9", "9.0", "10.0", "12.0", "12.1"],
}
# Doctor tells these from "block" itself. SGLang needs the last one's weights to.
_LEFT_OUT = ("block-split-by-tp", "block-float16", "v4-flash-base")


def write_formats(root):
    return {name: write_format(root, name) for name in CHANGES | RARER if name not in _LEFT_OUT}


def survey(engine, card, folders):
    tests = f"tests.engines.{engine.package}"
    on_card = importlib.import_module(f"{tests}.conftest").on_card
    function = importlib.import_module(f"{tests}.survey").stock_choices
    return on_card(card, function, folders, FAKE_DEEP_GEMM="capable")


def cells_of(engine, folders, picks):
    """By the table's key. Checkpoints that share one have to agree."""
    cells = {}
    for (name, layer, lacks), kernel in picks.items():
        model = files.load(str(folders[name])).model
        format = model.experts.format if layer == "moe" else model.dense
        cell = "none" if kernel.startswith("error") else kernel
        if engine.package == "vllm" and cell != "none":
            cell = engine.baseline(kernel, "").name.removesuffix(" (weight-only)")
        key = layer, *choices.case_of(model.producer, format), lacks
        assert cells.setdefault(key, cell) == cell, (name, key, kernel, cells[key])
    return cells


def store(engine, release, by_card):
    path, cards = choices.table_of(engine), CARDS[engine.package]
    table = dict(choices.rows_of.__wrapped__(engine)) if path.exists() else {}
    rows = {key: {card: by_card[card][key] for card in cards} for key in by_card[cards[0]]}
    table[release] = {
        key: row
        for key, row in rows.items()
        if key[3] == "nothing" or row != rows[*key[:3], "nothing"]
    }
    lines = [
        (*key, release, *row.values())
        for release in engine.tested
        for key, row in table.get(release, {}).items()
    ]
    for column in reversed(range(len(choices.KEY))):
        lines = _merged(lines, column)
    with path.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows([[*choices.KEY, *cards], *sorted(lines)])


def _merged(lines, column):
    """Lines that differ in this column alone become one."""
    words = collections.defaultdict(list)
    for line in sorted(lines):
        words[line[:column], line[column + 1 :]].append(line[column])
    return [(*before, " ".join(each), *after) for (before, after), each in words.items()]


def main():
    (package,) = (name for name, is_installed in ENGINES.items() if is_installed)
    engine = importlib.import_module(f"sm12x_plugin.engines.{package}.compat").ENGINE
    if engine.version() not in engine.tested:
        raise SystemExit(f"Add {engine.version()} to TESTED in {package}/compat.py first")
    with tempfile.TemporaryDirectory() as root:
        folders = write_formats(Path(root))
        surveys = {card: survey(engine, card, folders) for card in CARDS[package]}
        by_card = {card: cells_of(engine, folders, picks) for card, picks in surveys.items()}
    store(engine, engine.version(), by_card)


if __name__ == "__main__":
    main()
