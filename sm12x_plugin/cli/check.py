"""`sm12x check`. Imports wait, so that other commands start without torch."""

import argparse
import sys

from sm12x_plugin.bench import check, links, workload
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.presets import PRESETS
from sm12x_plugin.cli import options
from sm12x_plugin.core.spec import Case, format_of


def configure(parser: argparse.ArgumentParser) -> None:
    model = f"{options.MODEL_HELP}; or a preset: {', '.join(PRESETS)} (default: every format)"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=model)
    options.add_ranks(parser, "1, or a preset's own")
    summary = "check the links between this host's cards, in place of the kernels"
    parser.add_argument("--links", action="store_true", help=summary)
    parser.add_argument("--json", action="store_true", help="with --links, print it as JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from sm12x_plugin.autotune.card import why_not_the_gpu

    for is_wrong, problem in (
        (arguments.links and (arguments.model or arguments.tp), "--links takes no MODEL or --tp"),
        (arguments.tp and not arguments.model, "--tp needs a MODEL"),
        (arguments.json and not arguments.links, "--json needs --links"),
    ):
        if is_wrong:
            print(f"sm12x check: {problem}", file=sys.stderr)
            return 2
    try:
        if arguments.links:
            return 0 if links.run_check(arguments.json) else 1
        reason = why_not_the_gpu()
        cases = _cases_of(arguments) if arguments.model else check.usual_cases(not reason)
        if reason and arguments.model:
            raise OSError(f"a model's layers are too large to check without a GPU: {reason}")
        return 0 if check.run(cases, reason) else 1
    except (CheckpointError, OSError) as error:
        print(f"sm12x check: {error}", file=sys.stderr)
        return 1


def _cases_of(arguments: argparse.Namespace) -> dict[str, Case]:
    found = workload.find(arguments.model, arguments.tp)
    for reason in found.left_out:
        print(f"Left out: {reason}")
    dtype = "float16" if found.dtype == "float16" else "bfloat16"
    return {f"{spec.key} {format_of(spec).name}": Case(spec, dtype) for spec in found.layers}
