"""`sm12x tune`. Imports wait for `run`, so that other commands start without torch."""

import argparse
import sys

from sm12x_plugin.bench import presets
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.cli import options
from sm12x_plugin.core.tuning import NewerFormatError


def configure(parser: argparse.ArgumentParser) -> None:
    model = f"{options.MODEL_HELP}; or a preset: {', '.join(presets.MODELS)}"
    parser.add_argument("model", metavar="MODEL", help=model)
    options.add_ranks(parser, None)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from sm12x_plugin.bench import workload
    from sm12x_plugin.bench.gpu_runner import NoCardError, open_runner
    from sm12x_plugin.bench.tune.run import tune

    try:
        tuned = workload.find(arguments.model, arguments.tp)
        with open_runner() as runner:
            return 0 if tune(tuned, runner) else 1
    except (CheckpointError, NoCardError, NewerFormatError, OSError) as error:
        print(f"sm12x tune: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nsm12x tune: interrupted; the same command resumes", file=sys.stderr)
        return 130
