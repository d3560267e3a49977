"""The `sm12x` command."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from sm12x_plugin import __version__
from sm12x_plugin.cli import bench, check, compare, doctor, prepare
from sm12x_plugin.core.secrets import Secrets

_COMMAND = re.compile(r" (serve|-m) ")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            """Fail without the secrets of a serve command, which the message may quote."""
            super().error(Secrets.of(words).scrub(message))

    parser = Parser(prog="sm12x", description="FP8 kernels for sm_120 and sm_121.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, configure, summary in (
        ("check", check.configure, "compare the kernels with the reference, on this GPU if any"),
        ("doctor", doctor.configure, "say whether a model will start, with what command, and why"),
        ("bench", bench.configure_bench, "time the kernels on this GPU, beside the engine's"),
        (
            "compare",
            compare.configure,
            "time two servers, such as one with the plugin and one without",
        ),
        ("prepare", prepare.configure, "check, race and compile ahead of time, without weights"),
        ("tune", bench.configure_tune, "find the fastest kernels for a model on this GPU"),
    ):
        configure(commands.add_parser(name, help=summary, description=summary))
    takes_a_command = words[:1] in (["doctor"], ["prepare"]) and "--" in words
    end = words.index("--") if takes_a_command else len(words)
    # A lone word after it is a model, unless it is a whole command in quotes.
    is_command = len(words) > end + 2 or any(map(_COMMAND.search, words[end + 1 :]))
    serve = words[end + 1 :] if is_command else []
    arguments, flags = parser.parse_known_args(words[:end] if serve else words)
    if flags and not getattr(arguments, "takes_flags", False):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    arguments.words, arguments.serve, arguments.flags = words, serve, flags
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would try to flush it again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
