"""`sm12x compare`."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from sm12x_plugin.commands.base import flag_of
from sm12x_plugin.commands.sglang import CLI as SGLANG
from sm12x_plugin.commands.vllm import CLI as VLLM
from sm12x_plugin.core.packages import version_of

_ENGINES = {"vllm": VLLM, "sglang": SGLANG}
_REFUSED = {
    **dict.fromkeys(("--plugin", "--host", "--port", "--uds"), "the command sets that itself"),
    **dict.fromkeys(("--api-key", "--admin-api-key"), "its servers listen only on this machine"),
    **dict.fromkeys(("--headless", "--nnodes"), "it starts servers on one machine"),
    "--skip-tokenizer-init": "it compares the servers on text",
}


def configure(parser: argparse.ArgumentParser) -> None:
    # An engine's flag may begin as one of these does.
    parser.allow_abbrev, add = False, parser.add_argument
    parser.epilog = "Any other flag after MODEL goes to both servers."
    add("model", metavar="MODEL", help="a checkpoint's folder or Hugging Face name")
    add("--engine", choices=_ENGINES, help="default: the one that is installed")
    add("--json", action="store_true", help="print the report as JSON")
    add("--report", type=Path, metavar="FILE", help="default: sm12x-compare-DATE-TIME.md")
    parser.set_defaults(run=_run, takes_flags=True)


def _run(arguments: argparse.Namespace) -> int:
    flags = [word for word in arguments.flags if word != "--"]
    if refused := min(_REFUSED.keys() & map(flag_of, flags), default=None):
        return _fail(f"leave out {refused}: {_REFUSED[refused]}", 2)
    wanted = [arguments.engine] if arguments.engine else list(_ENGINES)
    if not (engine := next(filter(version_of, wanted), None)):
        return _fail(f"it needs {' or '.join(wanted)} in this environment", 1)
    path = arguments.report or Path(time.strftime("sm12x-compare-%Y%m%d-%H%M%S.md"))
    try:
        return _compare(engine, arguments.model, flags, path, arguments.json)
    except OSError as error:
        return _fail(str(error), 1)


def _compare(engine: str, model: str, flags: list[str], path: Path, as_json: bool) -> int:
    from sm12x_plugin.bench.compare import markdown, run

    # Now, and not after two models have loaded.
    run.cards()
    with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
        pass
    logs = Path(tempfile.mkdtemp(prefix="sm12x-compare-"))
    print(f"The servers' logs are in {logs}", file=sys.stderr)
    report = run.compare(_ENGINES[engine], model, flags, logs)
    print(json.dumps(report, indent=2) if as_json else markdown.summary(report), flush=True)
    path.write_text(markdown.render(report), encoding="utf-8")
    print(f"The report is in {path}", file=sys.stderr)
    if report["stock"]["problem"] or report["plugin"]["problem"]:
        return 1
    shutil.rmtree(logs)
    return 0


def _fail(problem: str, status: int) -> int:
    print(f"sm12x compare: {problem}", file=sys.stderr)
    return status
