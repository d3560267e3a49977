"""What a scheduler process knows of its own card and settings."""

import torch

from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines import dispatch
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.policy.select import Baseline, Choice


def choose(layer: LayerSpec, baseline: Baseline | None, index: int | None = None) -> Choice:
    capability = torch.cuda.get_device_capability(index)
    return dispatch.choose(layer, capability, index, Options.from_environment(), baseline)


def why_unsupported() -> str | None:
    if compat.is_batch_invariant_mode_enabled():
        return "deterministic inference is on, and the order of a sum depends on the batch size"
    return None
