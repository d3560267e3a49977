"""A kernel launch as data, so that one description is run, warmed up or cross-compiled."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sm12x_plugin.runtime.device import Device, interpreting

_INTERPRETING, _AS_IT_IS = interpreting(), contextlib.nullcontext()
if _INTERPRETING:
    from sm12x_plugin.runtime.interpreter import patch_interpreter

    patch_interpreter()


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]

    def run(self) -> None:
        # The interpreter computes in numpy, which would warn of NaN in lanes that are masked.
        with np.errstate(all="ignore") if _INTERPRETING else _AS_IT_IS:
            self.kernel[(self.programs,)](**self.arguments)

    def compile(self) -> Any:
        return self.kernel.warmup(grid=(self.programs,), **self.arguments)


def chain(
    launches: Sequence[Launch], device: Device, may_start_early: bool = False
) -> list[Launch]:
    """Let each launch but the first start while the one before it is still running.

    Every kernel calls `await_previous` before it touches scratch memory. It may read the
    caller's tensors earlier, because the first launch starts only once they are complete. The last
    never calls `release_next`: an engine's kernel may read its output before it waits.

    With `may_start_early` the first overlaps too, and all read only weights before they wait.
    """
    overlap = device.dependent_launch
    # From 3.10 on, Triton fuses a multiplication with an addition only on request.
    options = {"PDL": overlap, "enable_fp_fusion": True}
    first = 0 if may_start_early else 1
    return [
        Launch(kernel, programs, {**arguments, **options, "launch_pdl": overlap and index >= first})
        for index, (kernel, programs, arguments) in enumerate(launches)
    ]


# Triton's own two cost microseconds a call on the host.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the count of elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def alignment(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Return whether a tensor's start and rows are aligned, which Triton compiles for."""
    return tensor.data_ptr() % 16 == 0, tensor.stride(0) % 16 == 0


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a device current, as Triton compiles for and launches on that, and not the tensors'."""
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else _AS_IT_IS
