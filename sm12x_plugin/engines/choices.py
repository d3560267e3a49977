"""An engine's own choice of kernel, from the table that was recorded from each tested release.

An engine can answer only in a process that has imported it beside the card.
"""

import csv
import functools
import itertools
from pathlib import Path

from packaging.version import Version

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.engines.contract import Engine
from sm12x_plugin.policy.deployment import NONE, UNKNOWN, Deployment

# A line stands for each combination of its words in these columns. "lacks" is what the machine has
# not; such a case is there only if it differs from that with "nothing".
KEY = ("layer", "producer", "format", "lacks", "release")


def table_of(engine: Engine) -> Path:
    return Path(__file__).parent / engine.package / "choices.csv"


def case_of(producer: str, format: WeightFormat) -> tuple[str, str]:
    """Its producer and format, as the table has them."""
    block = "" if format.microscaled or not format.block else "-{}x{}".format(*format.block)
    name = format.name + block + "-weight-only" * format.weight_only
    return "none" if format.name == "unquantized" else producer, name


def recorded(
    engine: Engine, deployment: Deployment, layer: str, format: WeightFormat, lacks: str = "nothing"
) -> str:
    """An untested release goes by the nearest tested one, and 8.6 or 10.3 by 8.0 or 10.0."""
    version = Version(deployment.software.versions.get(engine.package) or engine.tested[-1])
    earlier = (release for release in engine.tested[::-1] if Version(release) <= version)
    rows = rows_of(engine).get(next(earlier, engine.tested[0]), {})
    key = layer, *case_of(deployment.model.producer, format)
    cells = rows.get((*key, lacks)) or rows.get((*key, "nothing"), {})
    major, minor = deployment.capability
    cell = next(filter(None, (cells.get(f"{major}.{n}") for n in range(minor, -1, -1))), UNKNOWN)
    return NONE if cell == "none" else cell


@functools.cache
def rows_of(engine: Engine) -> dict[str, dict[tuple[str, ...], dict[str, str]]]:
    """By release, then by the rest of KEY, then by capability."""
    rows: dict[str, dict[tuple[str, ...], dict[str, str]]] = {}
    for row in csv.DictReader(table_of(engine).read_text().splitlines()):
        for *key, release in itertools.product(*[row.pop(column).split() for column in KEY]):
            rows.setdefault(release, {})[*key] = row
    return rows
