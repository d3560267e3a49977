"""The docs' links, and their table of formats.

`python -m tests.test_docs` rewrites that table. The others come from `tests/engines/tables.py`.
"""

import re

import pytest

from sm12x_plugin.core.formats import FORMATS
from tests.engines.processes import ROOT
from tests.engines.tables import with_table

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "patches/README.md"]


def formats_table():
    yield "Format", "Block", "Scales", "Ops", "The engine can take it back"
    for format in FORMATS.values():
        block = "{}x{}".format(*format.block) if format.block else "row"
        scales = format.scale + ", and one a matrix" * format.is_nvfp4
        if format.bits < 16:
            fallback = "" if not format.ops else "yes" if format.has_fallback else "no"
            yield format.title, block, scales, ", ".join(format.ops) or "none", fallback


def with_current_tables(text):
    return with_table(text, "formats", formats_table())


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
    assert len(listed) > 25 and [name for name in listed if f'"{name}"' not in code] == []


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text()))
