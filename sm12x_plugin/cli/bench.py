"""`sm12x bench` and `sm12x tune`. Imports wait, so that other commands start without torch."""

import argparse
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable
from importlib import util
from pathlib import Path

from sm12x_plugin.bench import links, presets
from sm12x_plugin.bench.workload import Workload, find
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.presets import PRESETS
from sm12x_plugin.cli import options
from sm12x_plugin.core.spec import ROUTINGS
from sm12x_plugin.core.tuning import NewerFormatError

_SIZES = (1, 4, 16, 64, 1024, 8192)
_MOST_TOKENS = 131072
_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def configure_bench(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, [*PRESETS, *presets.SUITES]
    model = f"{options.MODEL_HELP}; or a preset: {', '.join(names)} (default %(default)s)"
    add("model", nargs="?", default=names[0], metavar="MODEL", help=model)
    options.add_ranks(parser, "1, or a preset's own")
    sizes = f"the batch sizes (default {' '.join(map(str, _SIZES))})"
    tokens = options.number_up_to(_MOST_TOKENS)
    add("--tokens", nargs="+", type=tokens, default=_SIZES, metavar="N", help=sizes)
    add("--routing", nargs="+", choices=ROUTINGS, default=ROUTINGS, help="default: all")
    add("--peers", nargs="+", metavar="BACKEND", help="time only these of the engines' backends")
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=_chart, metavar="FILE", help="draw it too, as .png, .svg or .pdf")
    add("--all-reduce", action="store_true", help="time NCCL's and the INT8 one, not the layers")
    parser.set_defaults(run=functools.partial(_either_bench, parser))


def _either_bench(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if not arguments.all_reduce:
        return _run("bench", _bench, arguments)
    for name in ("model", "tp", "routing", "peers", "plot"):
        if getattr(arguments, name) != parser.get_default(name):
            parser.error("--all-reduce takes only --tokens and --json")
    try:
        links.run_bench(sorted(set(arguments.tokens)), arguments.json)
    except OSError as error:
        print(f"sm12x bench: {error}", file=sys.stderr)
        return 1
    return 0


def configure_tune(parser: argparse.ArgumentParser) -> None:
    model = f"{options.MODEL_HELP}; or a preset: {', '.join(PRESETS)}"
    parser.add_argument("model", metavar="MODEL", help=model)
    options.add_ranks(parser, "1, or a preset's own")
    parser.set_defaults(run=functools.partial(_run, "tune", _tune))


def _run(name: str, command: Callable[..., int], arguments: argparse.Namespace) -> int:
    from sm12x_plugin.bench.gpu_runner import NoCardError

    try:
        return command(find(arguments.model, arguments.tp), arguments)
    except (CheckpointError, NoCardError, NewerFormatError, OSError) as error:
        print(f"sm12x {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if name == "tune":
            print("\nsm12x tune: interrupted; the same command resumes", file=sys.stderr)
        raise


def _tune(workload: Workload, arguments: argparse.Namespace) -> int:
    from sm12x_plugin.bench import gpu_runner
    from sm12x_plugin.bench.tune.run import tune

    with gpu_runner.open_runner() as runner:
        return 0 if tune(workload, runner) else 1


def _bench(workload: Workload, arguments: argparse.Namespace) -> int:
    from sm12x_plugin.bench import gpu_runner, report, text

    pairs = itertools.product(workload.engines, workload.layers)
    known = sorted({row.name for engine, layer in pairs for row in engine.backends_for(layer)})
    if unknown := [name for name in arguments.peers or () if name not in known]:
        choices = f"choose from {', '.join(known)}" if known else "no engine is installed"
        problem = f"{unknown[0]!r} is not a backend for these layers; {choices}"
        print(f"sm12x bench: --peers: {problem}", file=sys.stderr)
        return 2
    sizes, routings = sorted(set(arguments.tokens)), list(dict.fromkeys(arguments.routing))
    with gpu_runner.open_runner() as runner:
        found = report.build(workload, runner, sizes, routings, arguments.peers)
    print(json.dumps(found, indent=2) if arguments.json else text.render(found), flush=True)
    if arguments.plot:
        from sm12x_plugin.bench import plot

        plot.draw(found).savefig(arguments.plot)
    return int(report.ours_failed(found))


def _chart(value: str) -> Path:
    """Parse the chart's path, and refuse now what would fail after minutes of timing."""
    path = Path(value)
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{value!r} does not end in {', '.join(_CHART_SUFFIXES)}")
    if os.path.isdir(path) or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{value!r} cannot be written")
    if util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a chart needs matplotlib: pip install matplotlib")
    return path
