"""The `sm12x` command."""

import argparse
from collections.abc import Sequence

from sm12x_plugin import __version__
from sm12x_plugin.cli import check


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sm12x", description="FP8 kernels for sm_120 and sm_121.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "compare the kernels with the reference, on the GPU or else in the interpreter"
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=check.run)
    arguments = parser.parse_args(argv)
    return int(arguments.run())
