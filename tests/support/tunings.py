"""Tuning files for the card that the tests run on."""

import statistics

import triton

from sm12x_plugin.core import tuning
from sm12x_plugin.runtime.device import device_of
from tests.layers import DEVICE


def path_here():
    here = device_of.__wrapped__(DEVICE)
    return tuning.path_for(here.capability, here.sm_count, triton.__version__)


def timing_of(layer, baseline, ratios=(1.25, 1.25), tokens=(1, 1024)):
    """`ratios` are our times over the engine's, which takes 50 microseconds."""
    whose = layer.key, layer.format.name, baseline.engine, baseline.backend, baseline.release
    times = [50 * ratio for ratio in ratios], [50] * len(ratios)
    how = baseline.same_weights, tuning.plugin_build()
    speedup = round(statistics.geometric_mean(ratios), 3)
    return tuning.Timing(*whose, "Theirs", baseline.name, speedup, list(tokens), *times, *how)


def record(layer, baseline, *args, path=None):
    timing = timing_of(layer, baseline, *args)
    tuning.save_timing(path or path_here(), layer, baseline.engine, baseline.backend, timing)
