"""Gets each side's results: from a running server, from one that it starts, or from a file."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from sm12x_plugin import __version__
from sm12x_plugin.bench import server
from sm12x_plugin.bench.client import Client, ServerError
from sm12x_plugin.bench.compare import texts
from sm12x_plugin.bench.compare.measure import Plan, measure
from sm12x_plugin.bench.compare.results import Comparison, Side, Timed
from sm12x_plugin.comm.topology import slots
from sm12x_plugin.commands.serve import Command
from sm12x_plugin.core import settings
from sm12x_plugin.core.packages import installed_versions
from sm12x_plugin.core.secrets import Secrets

SCHEMA_VERSION = 1
# A server's address, the command that starts one, or results that were saved.
Source = str | Command | Side


def key_variable(role: str) -> str:
    """Return the variable that holds the API key of the baseline or the candidate."""
    return f"{role.upper()}_API_KEY"


def cards() -> list[dict[str, str]]:
    """Return each card's name and driver. Raises OSError."""
    return [{"name": slot.name, "driver": slot.driver} for slot in slots()]


def sides_of(sources: Mapping[str, Source], plan: Plan, logs: Path) -> dict[str, Side]:
    """Measure the servers in turn, by their roles. One that fails has a `problem`."""
    sides = {role: source for role, source in sources.items() if isinstance(source, Side)}
    steps = (len(sources) - len(sides)) * (len(plan.loads) + 2)
    with tqdm(total=steps, unit="step") as progress:
        for role, source in sources.items():

            def begin(step: str, role: str = role) -> None:
                progress.set_description(f"{role}: {step}")
                progress.update()

            if not isinstance(source, Side):
                others = next((side.loads for side in sides.values()), {})
                sides[role] = _measured(role, source, plan, others, logs / f"{role}.log", begin)
    return {role: sides[role] for role in sources}


def _measured(
    role: str,
    source: str | Command,
    plan: Plan,
    others: Mapping[str, Timed],
    log: Path,
    begin: Callable[[str], None],
) -> Side:
    key = os.environ.get(variable := key_variable(role), "").strip()
    side = Side(str(source), time.strftime("%Y-%m-%d %H:%M"), texts.digest(plan.text))
    opened: contextlib.AbstractContextManager[Client]
    if isinstance(source, Command):
        (side.source,), side.cards = source.lines(server.secrets_in(source)), cards()
        # Only the command itself is to enable the plugin.
        source = source._replace(variables=((settings.PLUGIN, "0"), *source.variables))
        opened = server.running(source, log, key)
    else:
        opened = contextlib.nullcontext(Client(source, key))
    begin("starting")
    try:
        with opened as client:
            measure(client, side, plan, others, begin)
    except ServerError as error:
        secrets = Secrets()
        secrets.hide_variables({variable: key})
        needs_key = f"The server wants another API key. Put it in {variable}\n"
        side.problem = needs_key * (error.status in (401, 403)) + secrets.scrub(str(error))
    if log.exists():
        side.log = server.plugins_lines(log)
    return side


def machine() -> dict[str, Any]:
    """Return this machine's releases and settings, which the servers that it starts have too."""
    return {
        "versions": {"sm12x-plugin": __version__} | installed_versions(),
        "variables": {name: os.environ[name] for name in settings.VARIABLES if name in os.environ},
    }


def as_json(sides: Mapping[str, Side], command: list[str] | None) -> dict[str, Any]:
    """Return the JSON report. `command` is the one that both servers share, if they do."""
    report: dict[str, Any] = {"schema_version": SCHEMA_VERSION, "command": command} | machine()
    report["cards"] = next((side.cards for side in sides.values() if side.cards), [])
    for role, name in (("baseline", "stock"), ("candidate", "plugin")):
        report[name] = _side_as_json(sides[role]) if role in sides else None
    both = Comparison(**sides) if len(sides) == 2 else None
    report["verdicts"] = both.verdicts() if both else {}
    return report | {"log_probabilities": both and both.log_probabilities()}


def _side_as_json(side: Side) -> dict[str, Any]:
    found = msgspec.to_builtins(side)
    for name, load in side.loads.items():
        rates = {"median": load.rate, "least": min(load.waves), "most": max(load.waves)}
        found["loads"][name]["tokens_per_second"] = {k: round(v, 1) for k, v in rates.items()}
    return found
