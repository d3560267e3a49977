"""The docs' links, and their tables that come from the code.

`python -m tests.test_docs` rewrites those tables.
"""

import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from sm12x_plugin.checkpoint import files
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.formats import FORMATS
from sm12x_plugin.core.settings import Options
from sm12x_plugin.doctor import machine, report
from sm12x_plugin.engines import source
from sm12x_plugin.engines.sglang import forecast as sglang
from sm12x_plugin.engines.vllm import forecast as vllm
from sm12x_plugin.policy.deployment import OURS, Deployment, Launch, Software
from tests.engines.processes import ROOT
from tests.formats import write_format
from tests.support import real_sizes

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "patches/README.md"]
WITH_NVCC = Software({"triton": "3.8.0"}, (13, 0), ninja=True)
CHECKPOINTS = {
    "FP8 block": "block",
    "FP8 per channel": "channel",
    "FP8 per tensor, static": "static",
    "MXFP8": "mxfp8",
    "DeepSeek-V4": "v4-flash",
    "compressed-tensors MXFP4": "compressed-mxfp4",
    "ModelOpt NVFP4": "modelopt-nvfp4",
}
RECIPES = {
    ("deepseek-ai/DeepSeek-V4-Flash", "v4-flash"): (
        "1x RTX PRO 6000", "2x RTX PRO 6000", "8x RTX 5090", "2x DGX Spark",
    ),
    ("deepseek-ai/DeepSeek-R1", "v3"): ("4x RTX PRO 6000", "8x RTX PRO 6000"),
    ("deepseek-ai/DeepSeek-V3.2", "v3.2"): ("8x RTX PRO 6000",),
    ("nvidia/DeepSeek-V3.2-NVFP4", "v3.2-nvfp4"): ("8x RTX PRO 6000",),
}  # fmt: skip


def recipes_table(root):
    yield "Model", "Cards", "Engine", "Verdict", "Command", "The plugin"
    for (name, stand_in), machines in RECIPES.items():
        checkpoint = files.load(str(real_sizes.write_model(root, stand_in)))._replace(name=name)
        for cards in machines:
            each = machine.named_cards(cards)
            question = report.Question(checkpoint, each, Launch(len(each.each)))
            with (
                mock.patch.object(source, "package_folder", lambda package: None),
                mock.patch.dict(os.environ, clear=True),
            ):
                engines = report.build(question, WITH_NVCC, Options(force=False))["engines"]
            rows = {}
            for engine in engines.values():
                rows.setdefault(_recipe(engine), []).append(engine["name"])
            for row, names in rows.items():
                yield name.replace("deepseek-ai/", ""), cards, ", ".join(names), *row


def _recipe(engine):
    if not engine["command"]:
        return f"{engine['verdict']}: `{engine['traps'][0]['name']}`", "", ""
    words = {"moe": "experts", "dense": "dense layers"}
    gains = [words[row["layer"]] for row in engine["layers"] if row["with_plugin"] == OURS]
    gains += [f"removes `{t['name']}`" for t in engine["traps"] if t["severity"] == "removed"]
    return engine["verdict"], f"`{engine['command']}`", ", ".join(dict.fromkeys(gains)) or "nothing"


def formats_table(root):
    yield "Format", "Block", "Scales", "Ops", "The engine can take it back"
    for format in FORMATS.values():
        block = "{}x{}".format(*format.block) if format.block else "row"
        scales = format.scale + ", and one a matrix" * format.global_scale
        if format.bits < 16:
            fallback = "" if not format.ops else "yes" if format.has_fallback else "no"
            yield format.title, block, scales, ", ".join(format.ops) or "none", fallback


def kernels_table(root):
    yield "Checkpoint", "vLLM experts", "vLLM dense", "SGLang experts", "SGLang dense"
    for title, name in CHECKPOINTS.items():
        checkpoint = files.load(str(write_format(root, name)))
        deployment = Deployment(
            checkpoint, Launch(), Card((12, 0)), WITH_NVCC, Options(force=False)
        )
        yield (
            title,
            *(_cell(pick) for engine in (vllm, sglang) for pick in engine.picks(deployment)),
        )


def _cell(pick):
    without, ours = (re.sub(r" \(.*|:.*", "", name) for name in pick[1:3])
    return ours if ours == without else f"{without} → **{ours}**"


TABLES = {"formats": formats_table, "kernels": kernels_table, "recipes": recipes_table}


def with_current_tables(text):
    def table(found):
        with tempfile.TemporaryDirectory() as root:
            header, *rows = TABLES[found[1]](Path(root))
        lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
        return "\n".join([f"<!-- {found[1]} -->", lines[0], "|---" * len(header) + "|", *lines[1:]])

    return re.sub(r"<!-- (\w+) -->(\n\|.*)*", table, text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_tables_are_current_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert text == with_current_tables(text), "run python -m tests.test_docs"
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_troubleshooting_has_every_trap_and_no_other():
    code = "".join(file.read_text() for file in (ROOT / "sm12x_plugin").rglob("*.py"))
    page = (ROOT / "docs/troubleshooting.md").read_text().partition("## In doctor's report")[2]
    listed = set(re.findall(r"`([a-z0-9]+(?:-[a-z0-9]+)+)`", page))
    assert set(re.findall(r'Trap\(\s*"([a-z0-9-]+)"', code)) <= listed
    assert len(listed) > 30 and [name for name in listed if f'"{name}"' not in code] == []


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text()))
