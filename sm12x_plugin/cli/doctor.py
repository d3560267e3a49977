"""`sm12x doctor`."""

import argparse
import json
import re
import sys

from sm12x_plugin.checkpoint import files
from sm12x_plugin.cli import options
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.settings import Options
from sm12x_plugin.doctor import machine, report, text


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=options.MODEL_HELP)
    options.add_ranks(parser, 1)
    add(
        "--gpu",
        type=_card,
        action="append",
        metavar="12.0",
        help="ask about a card of this capability, not those that are here; repeat it for a mix",
    )
    add("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        wanted = Options.from_environment()
        checkpoint = None if arguments.model is None else files.load(arguments.model)
    except ValueError as error:
        print(f"sm12x doctor: {error}", file=sys.stderr)
        return 1
    cards = arguments.gpu or machine.find_cards()
    found = report.build(checkpoint, arguments.tp, cards, machine.find_software(), wanted)
    print(json.dumps(found, indent=2) if arguments.json else text.render(found).rstrip())
    return 0


def _card(value: str) -> Card:
    found = re.fullmatch(r"([1-9][0-9]?)\.([0-9])|sm_?([1-9][0-9]?)([0-9])", value)
    if not found:
        raise argparse.ArgumentTypeError(f"{value!r} is not a capability, such as 12.0 or sm_120")
    major, minor = (int(part) for part in found.groups() if part)
    return Card((major, minor))
