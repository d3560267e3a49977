"""Tuning files for the card that the tests run on."""

import statistics

import triton

from sm12x_plugin import ops
from sm12x_plugin.autotune.timing import name_race
from sm12x_plugin.core import tuning
from sm12x_plugin.runtime.device import device_of
from tests.layers import DEVICE

OPS = tuple(ops.registry())


def path_here():
    here = device_of.__wrapped__(DEVICE)
    return tuning.path_for(here.capability, here.sm_count, triton.__version__)


def timing_of(layer, baseline, ratios=(1.25, 1.25), tokens=(1, 1024)):
    """`ratios` are our times over the engine's, which takes 50 microseconds."""
    return tuning.Timing(
        **name_race(layer, baseline),
        kernel="Theirs",
        baseline=baseline.name,
        engine_speedup=round(statistics.geometric_mean(ratios), 3),
        tokens=list(tokens),
        plugin_microseconds=[50 * ratio for ratio in ratios],
        engine_microseconds=[50] * len(ratios),
        shared=baseline.layout is not None,
    )


def record(layer, baseline, *args, path=None):
    tuning.save_race(path or path_here(), layer, timing_of(layer, baseline, *args))
