"""The GPU of this worker. vLLM's own checks look at the first one, whichever worker asks."""

from sm12x_plugin.core.capability import Capability
from sm12x_plugin.engines.vllm import compat


def own_capability(index: int | None = None) -> Capability:
    """Return a GPU's capability, from CUDA once that is up: NVML may number cards otherwise."""
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.get_device_capability(index)
    major, minor = compat.current_platform.get_device_capability(index or 0)
    return major, minor


def own_name() -> str:
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    return compat.current_platform.get_device_name()
