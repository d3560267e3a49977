"""The docs' links, and their tables that come from the code.

`python -m tests.test_docs` rewrites those tables.
"""

import re
import tempfile
from pathlib import Path

import pytest

from sm12x_plugin.checkpoint import files
from sm12x_plugin.core.formats import FORMATS
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines.sglang import forecast as sglang
from sm12x_plugin.engines.vllm import forecast as vllm
from sm12x_plugin.policy.deployment import Deployment, Software
from tests.engines.processes import ROOT
from tests.formats import write_format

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
        deployment = Deployment(checkpoint, 1, (12, 0), WITH_NVCC, Options(force=False))
        yield (
            title,
            *(_cell(pick) for engine in (vllm, sglang) for pick in engine.picks(deployment)),
        )


def _cell(pick):
    without, ours = (re.sub(r" \(.*|:.*", "", name) for name in pick[1:3])
    return ours if ours == without else f"{without} → **{ours}**"


TABLES = {"formats": formats_table, "kernels": kernels_table}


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


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text()))
