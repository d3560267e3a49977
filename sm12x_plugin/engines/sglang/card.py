"""What a scheduler process knows of its own card and settings."""

import torch

from sm12x_plugin.core.capability import Capability
from sm12x_plugin.engines.sglang import compat


def capability_of(tensor: torch.Tensor) -> Capability:
    return torch.cuda.get_device_capability(tensor.device.index)


def determinism_problem() -> str | None:
    if compat.is_batch_invariant_mode_enabled():
        return "deterministic inference is on, and the order of a sum depends on the batch size"
    return None
