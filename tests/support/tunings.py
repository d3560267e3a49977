"""Tuning files for the card that the tests run on."""

import triton

from sm12x_plugin.core import tuning
from sm12x_plugin.runtime.device import device_of
from tests.layers import DEVICE


def path_here():
    here = device_of.__wrapped__(DEVICE)
    return tuning.path_for(here.capability, here.sm_count, triton.__version__)


def record_faster(rival, layer, kernel="Theirs"):
    tuning.save(path_here(), {}, {rival.key(layer): tuning.FasterPeer(kernel, 1.25)})
