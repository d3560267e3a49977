"""`sm12x tune`. Imports wait for `run`, so that other commands start without torch."""

import argparse
import sys

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.cli import options
from sm12x_plugin.common.tuning import NewerFormatError
from sm12x_plugin.measure import presets, subject


def configure(parser: argparse.ArgumentParser) -> None:
    model = f"{options.MODEL_HELP}; or a preset: {', '.join(presets.MODELS)}"
    parser.add_argument("model", metavar="MODEL", help=model)
    options.add_ranks(parser, None)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from sm12x_plugin.measure.station import NoCardError, open_station
    from sm12x_plugin.tune.run import tune

    try:
        tuned = subject.find(arguments.model, arguments.tp)
        with open_station() as station:
            return 0 if tune(tuned, station) else 1
    except (CheckpointError, NoCardError, NewerFormatError, OSError) as error:
        print(f"sm12x tune: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nsm12x tune: interrupted; the same command resumes", file=sys.stderr)
        return 130
