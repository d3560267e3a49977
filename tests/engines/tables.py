"""The docs' tables that come from doctor, one of each for each engine.

`python -m tests.engines.tables` rewrites those of the installed engine.
"""

import importlib.util
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.engines.doctor import ask
from tests.engines.processes import ROOT
from tests.formats import write_format
from tests.support import real_sizes

_CHECKPOINTS = {
    "FP8 block": "block",
    "FP8 per channel": "channel",
    "FP8 per tensor, static": "static",
    "MXFP8": "mxfp8",
    "DeepSeek-V4": "v4-flash",
    "compressed-tensors MXFP4": "compressed-mxfp4",
    "ModelOpt NVFP4": "modelopt-nvfp4",
}
_RECIPES = {
    ("deepseek-ai/DeepSeek-V4-Flash-0731", "v4-flash-0731"): ("2x RTX PRO 6000", "2x DGX Spark"),
    ("deepseek-ai/DeepSeek-V4.1-Flash", "v4.1-flash-whole"): ("4x RTX PRO 6000",),
    ("nvidia/DeepSeek-V3.2-NVFP4", "v3.2-nvfp4"): ("8x RTX PRO 6000",),
    ("deepseek-ai/DeepSeek-R1", "v3"): ("8x RTX PRO 6000",),
    ("Qwen/Qwen3-30B-A3B-FP8", "qwen3-30b"): ("1x RTX PRO 6000", "1x DGX Spark"),
}


def _recipes(root):
    yield "Model", "Cards", "Context", "On the plugin's kernels", "Command"
    words = {"moe": "experts", "moe_block": "MoE block", "dense": "dense layers"}
    words |= {"mhc": "hyper-connections", "attention": "attention"}
    for (name, stand_in), machines in _RECIPES.items():
        # Doctor goes by the name for the parsers.
        folder = real_sizes.write_model(root, stand_in).rename(root / name.partition("/")[2])
        for cards in machines:
            answer = ask(folder, "--tp", cards.partition("x")[0], gpu=cards)
            assert answer.verdict == "starts", answer.said()
            yield (
                folder.name,
                cards,
                f"{answer.memory['context_length'] // 1000}k",
                ", ".join(word for kind, word in words.items() if kind in answer.taken),
                f"`{answer.command.replace(str(folder), name)}`",
            )


def _kernels(root):
    yield "Checkpoint", "Experts", "Dense layers"
    for title, name in _CHECKPOINTS.items():
        # SGLang needs more of V4's config than the small one has.
        write = real_sizes.write_model if name == "v4-flash" else write_format
        answer = ask(write(root, name, num_hidden_layers=3), "--tp", 1)
        rows = {row["layer"]: _cell(row) for row in answer.layers if answer.command}
        yield title, *(rows.get(layer, answer.verdict) for layer in ("moe", "dense"))


def _cell(row):
    without, ours = (
        re.sub(r" \(.*|:.*", "", row[key]) for key in ("without_plugin", "with_plugin")
    )
    return ours if ours == without else f"{without} → **{ours}**"


class Table(NamedTuple):
    page: Path
    rows: Callable


TABLES = {
    "recipes": Table(ROOT / "README.md", _recipes),
    "kernels": Table(ROOT / "docs/support.md", _kernels),
}


def with_table(text, marker, rows):
    """Return the page with these rows under the comment that holds the marker."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    lines = f"<!-- {marker} -->", header, "|---" * (header.count(" | ") + 1) + "|", *body
    return re.sub(rf"<!-- {marker} -->(\n\|.*)*", lambda _: "\n".join(lines), text)


def rewritten(name, engine):
    page, rows = TABLES[name]
    with tempfile.TemporaryDirectory() as root:
        found = list(rows(Path(root)))
    return with_table(page.read_text(), f"{name}: {engine}", found)


if __name__ == "__main__":
    (installed,) = filter(importlib.util.find_spec, ("vllm", "sglang"))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SM12X_CACHE_DIR"] = cache
        for name, table in TABLES.items():
            table.page.write_text(rewritten(name, installed))
