"""`sm12x compare`."""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from sm12x_plugin.bench.compare import markdown, results, run, texts
from sm12x_plugin.bench.compare.measure import DEFAULT_LOADS, Plan
from sm12x_plugin.bench.compare.results import Load, Side
from sm12x_plugin.bench.server import UNREACHABLE, secrets_in
from sm12x_plugin.cli import options
from sm12x_plugin.commands import serve
from sm12x_plugin.commands.base import flag_of, why_refused
from sm12x_plugin.core.packages import version_of
from sm12x_plugin.core.secrets import Secrets

_ENGINES = {cli.engine.package: cli for cli in serve.CLIS}
_ROLES = "baseline", "candidate"
# When both servers get the same flags.
_REFUSED = {
    **dict.fromkeys(("--plugin", "--host", "--port"), "the command sets that itself"),
    "--nnodes": "start such servers yourself, and give --baseline and --candidate",
}
_WAVES, _MOST_REQUESTS, _MOST_TOKENS = 9, 256, 2**21
_ADDRESS = re.compile(r"(https?://[\w.:\[\]-]+(?:/[\w.~/-]*?)??)(?:/v1)?/?", re.ASCII)


class _UsageError(Exception):
    """Says what is wrong with the arguments."""


def configure(parser: argparse.ArgumentParser) -> None:
    # An engine's flag may begin as one of these does.
    parser.allow_abbrev, add = False, parser.add_argument
    parser.epilog = (
        "A SERVER is a running server's address, a whole serve command in quotes, or a file from "
        f"--save. Put API keys in {' and '.join(map(run.key_variable, _ROLES))}."
    )
    model = "serve this model without the plugin and with it; any other flag goes to both servers"
    add("model", nargs="?", metavar="MODEL", help=model)
    add("--engine", choices=_ENGINES, help="for MODEL (default: the one that is installed)")
    add("--baseline", metavar="SERVER", help="what you run now")
    add("--candidate", metavar="SERVER", help="what you might run")
    add("--save", type=Path, metavar="FILE", help="keep one server's results, to compare later")
    loads = "requests at once, tokens in and tokens out, as in 4:128:256; 1:8192:1 is a prefill"
    add("--loads", nargs="+", type=_load, metavar="R:IN:OUT", help=loads)
    waves = f"how often each load is timed (default {_WAVES})"
    add("--waves", type=_waves, default=_WAVES, metavar="N", help=waves)
    add("--text", type=Path, metavar="FILE", help="cut the prompts from this UTF-8 file")
    add("--json", action="store_true", help="print the report as JSON")
    add("--report", type=Path, metavar="FILE", help="default: sm12x-compare-DATE-TIME.md")
    parser.set_defaults(run=_run, takes_flags=True)


def _load(value: str) -> Load:
    if len(parts := value.split(":")) != 3:
        raise argparse.ArgumentTypeError(f"{value!r} is not three numbers, as in 4:128:256")
    requests, tokens = options.number_up_to(_MOST_REQUESTS), options.number_up_to(_MOST_TOKENS)
    return Load(requests(parts[0]), tokens(parts[1]), tokens(parts[2]))


def _waves(value: str) -> int:
    if (waves := options.number_up_to(results.MOST_WAVES)(value)) < results.FEWEST_WAVES:
        raise argparse.ArgumentTypeError(f"under {results.FEWEST_WAVES} cannot show the noise")
    return waves


def _run(arguments: argparse.Namespace) -> int:
    try:
        return _compare(arguments)
    except (_UsageError, OSError) as error:
        print(f"sm12x compare: {Secrets.of(arguments.words).scrub(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, _UsageError) else 1


def _compare(arguments: argparse.Namespace) -> int:
    sources = _sources(arguments)
    saved = next((source for source in sources.values() if isinstance(source, Side)), None)
    loads = arguments.loads or (saved and [load.asked for load in saved.loads.values()])
    plan = Plan(tuple(loads or DEFAULT_LOADS), arguments.waves, _text(arguments.text))
    report = arguments.report or Path(time.strftime("sm12x-compare-%Y%m%d-%H%M%S.md"))
    # Now, and not after two models have loaded.
    _expect_writable(arguments, report, *[arguments.save] * bool(arguments.save))
    logs = Path(tempfile.mkdtemp(prefix="sm12x-compare-"))
    if starts := [source for source in sources.values() if isinstance(source, serve.Command)]:
        run.cards()
        print(f"The servers' logs are in {logs}", file=sys.stderr)
    sides = run.sides_of(sources, plan, logs)
    has_failed = any(side.problem for side in sides.values())
    if arguments.save and not has_failed:
        (side,) = sides.values()
        results.save(side, arguments.save)
    report.write_text(markdown.render(sides), encoding="utf-8")
    shared = arguments.model and [*starts[0].cli.SERVE, *starts[0].arguments]
    as_json = run.as_json(sides, shared and secrets_in(starts[0]).hide_flags(shared))
    print(json.dumps(as_json, indent=2) if arguments.json else markdown.summary(sides), flush=True)
    print(f"The report is in {report}", file=sys.stderr)
    if not (has_failed and starts):
        shutil.rmtree(logs)
    return int(has_failed)


def _sources(arguments: argparse.Namespace) -> dict[str, run.Source]:
    given = {role: value for role in _ROLES if (value := getattr(arguments, role)) is not None}
    flags = [word for word in arguments.flags if word != "--"]
    if given and (arguments.model or arguments.engine or flags):
        extra = flag_of(flags[0]) if flags else "--engine" if arguments.engine else "MODEL"
        raise _UsageError(f"{extra or 'MODEL'} does not go with --baseline or --candidate")
    if not (given or arguments.model):
        raise _UsageError("give a MODEL, or --baseline and --candidate")
    if (len(given) == 1) != bool(arguments.save):
        raise _UsageError("give both --baseline and --candidate, or one of them and --save")
    for variable in map(run.key_variable, _ROLES):
        if not re.fullmatch(r"[ -~]*", os.environ.get(variable, "").strip()):
            raise _UsageError(f"{variable} holds a character that an API key cannot have")
    if given:
        return {role: _source(role, value) for role, value in given.items()}
    if problem := why_refused(flags, _REFUSED | UNREACHABLE):
        raise _UsageError(problem)
    wanted = [arguments.engine] if arguments.engine else list(_ENGINES)
    if not (engine := next(filter(version_of, wanted), None)):
        raise OSError(f"it needs {' or '.join(wanted)} in this environment")
    cli = _ENGINES[engine]
    stock = serve.Command(cli, (sys.executable, "-m", *cli.SERVER), (arguments.model, *flags))
    return {"baseline": stock, "candidate": stock.plus("--plugin", "sm12x")}


def _source(role: str, value: str) -> run.Source:
    if re.match(r"https?://", value):
        if not (address := _ADDRESS.fullmatch(value)):
            form = "an address such as http://127.0.0.1:8000, without a login or a query"
            raise _UsageError(f"--{role} has to be {form}. A key goes in {run.key_variable(role)}")
        return address[1]
    if os.path.exists(value):
        try:
            return results.read(Path(value))
        except ValueError as error:
            raise OSError(f"{value}: {error}") from error
    try:
        command = serve.read([value])
    except ValueError as error:
        kinds = "an address that begins with http://, a file, or a serve command"
        raise _UsageError(f"--{role} is not {kinds} ({error})") from error
    if problem := why_refused(command.arguments, UNREACHABLE):
        raise _UsageError(problem)
    return command


def _text(path: Path | None) -> str:
    if path is None:
        return texts.default()
    with path.open("rb") as file:
        content = file.read(texts.MOST_BYTES + 1)
    if len(content) > texts.MOST_BYTES:
        raise OSError(f"{path} is over the limit of {texts.MOST_BYTES // 2**20} MiB")
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise OSError(f"{path} is not UTF-8 text: {error}") from error
    if len(text.strip()) < texts.FEWEST_CHARACTERS:
        raise OSError(f"{path} needs at least {texts.FEWEST_CHARACTERS} characters")
    return text


def _expect_writable(arguments: argparse.Namespace, *outputs: Path) -> None:
    inputs = filter(None, (arguments.baseline, arguments.candidate, arguments.text))
    taken = set(map(os.path.realpath, inputs))
    for path in outputs:
        if os.path.realpath(path) in taken:
            raise _UsageError(f"{path} is named twice, and would be overwritten")
        taken.add(os.path.realpath(path))
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
