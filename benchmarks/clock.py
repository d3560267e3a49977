"""The plugin's own timer, for a function and a list of its inputs."""

import functools
import statistics
import time

import torch

from sm12x_plugin.autotune import card


@functools.cache
def _clock():
    return card.Clock(card.torch_device())


def microseconds(run, inputs, rest=0):
    """A card that has just worked hard clocks lower, so it may `rest` some seconds first."""
    torch.cuda.synchronize()
    time.sleep(rest)
    (rounds,) = _clock().in_turns([[functools.partial(run, each) for each in inputs]])
    return statistics.median(rounds)
