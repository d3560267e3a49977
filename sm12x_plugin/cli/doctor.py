"""`sm12x doctor`."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator

from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.presets import PRESETS
from sm12x_plugin.cli import options
from sm12x_plugin.commands import serve
from sm12x_plugin.core.secrets import Secrets
from sm12x_plugin.doctor import machine, report
from sm12x_plugin.policy.options import Options


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model = f"{options.MODEL_HELP}; or a preset: {', '.join(PRESETS)}"
    add("model", nargs="?", metavar="MODEL", help=model)
    options.add_ranks(parser, "the smallest that fits")
    add(
        "--gpu",
        type=_cards,
        action="append",
        metavar="CARD",
        help="ask about other cards than these: 12.0, 'RTX 5090' or '2x Spark'; may be repeated",
    )
    add("--trust-remote-code", action="store_true", help="let the engine run MODEL's own code")
    add("--strict", action="store_true", help="exit with 1 unless it starts without changes")
    add("--json", action="store_true", help="print the report as JSON")
    add("-v", "--verbose", action="store_true", help="check and list the plugin's hooks too")
    parser.epilog = "In place of MODEL and --tp, give your whole serve command after --."
    parser.set_defaults(run=run, refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    if arguments.serve and (arguments.model or arguments.tp):
        arguments.refuse("the command after -- takes the place of MODEL and --tp")
    try:
        own = serve.read(arguments.serve) if arguments.serve else None
    except ValueError as error:
        arguments.refuse(f"the command after --: {error}")
    try:
        with _variables(dict(own.variables) if own else {}):
            Options.from_environment()
            found = report.build(_question(arguments, own), machine.find_software())
    except ValueError as error:
        print(f"sm12x doctor: {Secrets.of(arguments.words).scrub(str(error))}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(found, indent=2))
    else:
        from sm12x_plugin.doctor import text

        text.show(found, arguments.verbose)
    return int(arguments.strict and report.has_obstacle(found))


def _question(arguments: argparse.Namespace, own: serve.Command | None) -> report.Question:
    checkpoint = None if arguments.model is None else files.find(arguments.model)
    named = arguments.gpu or [machine.find_cards()]
    each = tuple(card for cards in named for card in cards.each)
    cards = named[0] if len(named) == 1 else machine.Cards(each)
    flags = arguments.tp, arguments.trust_remote_code, arguments.verbose
    return report.Question(cards, checkpoint, own, *flags)


@contextlib.contextmanager
def _variables(variables: dict[str, str]) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _cards(value: str) -> machine.Cards:
    try:
        return machine.named_cards(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
