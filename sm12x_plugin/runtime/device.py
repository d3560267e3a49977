"""What the planners may know about a GPU. Never its name: one card has several."""

import functools
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability, emulates_fp8, has_fp8, is_sm12x
from sm12x_plugin.core.tuning import UNTUNED, Tuning, load, path_for


@dataclass(frozen=True)
class Device:
    capability: Capability
    sm_count: int
    # The MMA that takes UE8M0 scales. With unit scales it gives the plain FP8 MMA's
    # result, and GeForce cards run it at twice the rate.
    block_scaled_mma: bool = False
    # Programmatic dependent launch: a kernel may start before the last has ended.
    dependent_launch: bool = False
    # Left alone, ptxas spills a few registers so that one more program fits on an SM. That is
    # no gain where shared memory runs out first, and naming the hardware's limit stops it.
    gemm_registers: int | None = None
    # What the programs on one SM have between them.
    shared_bytes: int = 100 * 1024
    # The default is the smallest among the sm_12x cards, which is the DGX Spark's.
    l2_bytes: int = 24 * 2**20
    tuning: Tuning = UNTUNED


# The interpreter follows the same plans as a card, less the instructions that it lacks.
INTERPRETER = Device((12, 0), sm_count=1)


def describe(capability: Capability, sm_count: int, triton_version: str) -> Device:
    compact = is_sm12x(capability) or capability == (8, 9)
    has_scaled_mma = is_sm12x(capability) and not emulates_fp8(capability, triton_version)
    return Device(
        capability,
        sm_count,
        block_scaled_mma=has_scaled_mma and settings.SCALED_MMA not in settings.disabled(),
        dependent_launch=capability >= (9, 0) and settings.PDL not in settings.disabled(),
        gemm_registers=255 if compact else None,
        shared_bytes=(100 if compact else 228) * 1024,
    )


def allows(device: Device, block_scaled_mma: bool, registers: int | None) -> bool:
    """Return whether a plan may ask these of the device."""
    has_mma = device.block_scaled_mma or not block_scaled_mma
    return has_mma and (registers is None or 32 <= registers <= 255)


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def device_of(device: torch.device) -> Device:
    """Describe the GPU that holds a tensor, or raise if the kernels cannot run there."""
    if interpreting():
        return _with_tuning(INTERPRETER)
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(
            f"x is on {device}; expected an NVIDIA GPU, or TRITON_INTERPRET=1 set before "
            "Triton is imported"
        )
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    if not has_fp8(capability):
        raise ValueError(
            f"x is on {device}, of capability {capability[0]}.{capability[1]}; expected "
            "8.9 or later, for FP8"
        )
    if emulates_fp8(capability, triton.__version__):
        warnings.warn(
            f"Triton {triton.__version__} runs FP8 products in 16 bits on sm_121. Results are "
            "right but slower; Triton 3.8 uses the FP8 tensor cores.",
            stacklevel=2,
        )
    described = describe(capability, properties.multi_processor_count, triton.__version__)
    return _with_tuning(replace(described, l2_bytes=properties.L2_cache_size))


def tuning_path(device: Device) -> Path:
    return path_for(device.capability, device.sm_count, triton.__version__)


def _with_tuning(device: Device) -> Device:
    return replace(device, tuning=load(tuning_path(device)))
