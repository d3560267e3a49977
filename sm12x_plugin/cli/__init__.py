"""The `sm12x` command."""

import argparse
import re
import sys
from collections.abc import Sequence

from sm12x_plugin import __version__
from sm12x_plugin.bench import check
from sm12x_plugin.cli import bench, doctor

_COMMAND = re.compile(r" (serve|-m) ")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sm12x", description="FP8 kernels for sm_120 and sm_121.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "compare the kernels with the reference, on the GPU or else in the interpreter"
    command = commands.add_parser("check", help=summary, description=summary)
    command.set_defaults(run=lambda _: check.run())
    for name, configure, summary in (
        ("doctor", doctor.configure, "say whether a model will start, with what command, and why"),
        ("bench", bench.configure_bench, "time the kernels on this GPU, beside the engine's"),
        ("tune", bench.configure_tune, "find the fastest kernels for a model on this GPU"),
    ):
        configure(commands.add_parser(name, help=summary, description=summary))
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if words[:1] == ["doctor"] and "--" in words else len(words)
    # A lone word after it is a model, unless it is a whole command in quotes.
    is_command = len(words) > end + 2 or any(map(_COMMAND.search, words[end + 1 :]))
    serve = words[end + 1 :] if is_command else []
    arguments = parser.parse_args(words[:end] if serve else words)
    arguments.serve = serve
    return int(arguments.run(arguments))
