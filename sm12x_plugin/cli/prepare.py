"""`sm12x prepare`: fills the caches by starting the user's own server once, on random weights."""

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

from sm12x_plugin.bench import server
from sm12x_plugin.bench.client import ServerError
from sm12x_plugin.commands import serve
from sm12x_plugin.commands.base import why_refused
from sm12x_plugin.core import settings
from sm12x_plugin.engines.enable import RANDOM_WEIGHTS

_REFUSED = server.UNREACHABLE | {"--nnodes": "it prepares one machine"}
# The plugin's lines which say that a later start would have work left.
_UNFINISHED = re.compile("was not raced against|no kernels are timed|could not be kept")
# So many words and tokens take a batch through prefill and decode.
_PROMPT, _NEW_TOKENS = "word " * 64, 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] -- COMMAND"
    parser.epilog = "COMMAND is the whole vllm serve or sglang serve command that you will run."
    parser.set_defaults(run=_run, refuse=parser.error)


def _run(arguments: argparse.Namespace) -> int:
    try:
        command = serve.read(arguments.serve)
    except ValueError as error:
        arguments.refuse(f"the command after --: {error}")
    if problem := why_refused(command.arguments, _REFUSED):
        arguments.refuse(problem)
    log = Path(tempfile.mkdtemp(prefix="sm12x-prepare-"), "server.log")
    print(f"Starting the server on random weights. Its log is {log}", file=sys.stderr)
    try:
        lines = _start_once(command, log)
    except ServerError as error:
        print(f"sm12x prepare: {error}", file=sys.stderr)
        return 1
    print(*lines, sep="\n")
    if problem := _problem_in(lines):
        print(f"sm12x prepare: the caches are not ready: {problem}", file=sys.stderr)
        return 1
    shutil.rmtree(log.parent)
    print("The caches are ready. A start of this command on this kind of card will time nothing.")
    return 0


def _start_once(command: serve.Command, log: Path) -> list[str]:
    """Start the server, send it one request, stop it, and return the plugin's lines."""
    variables = *command.variables, (settings.PLUGIN, "1"), (settings.PREPARING, "1")
    # The settings of the user's own loader would stop the dummy one.
    command = command.without("--model-loader-extra-config").setting("--load-format", "dummy")
    with server.running(command._replace(variables=variables), log) as client:
        model, _ = client.model()
        client.stream({"model": model, "prompt": _PROMPT, "max_tokens": _NEW_TOKENS})
    return server.plugins_lines(log)


def _problem_in(lines: list[str]) -> str | None:
    if not any(RANDOM_WEIGHTS in line for line in lines):
        return "the plugin did not act in the server's workers. Run sm12x doctor on the command"
    return next(filter(_UNFINISHED.search, lines), None)
