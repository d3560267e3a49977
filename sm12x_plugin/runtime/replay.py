"""Runs an op's launches. Triton's own dispatch would cost an eager call more than its kernels do.

The first call of a kind builds the launches on stand-ins for its tensors, and notes where in them
each pointer lies. Later calls only add those offsets to their own tensors' addresses.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from sm12x_plugin.runtime.device import Device, device_of, interpreting
from sm12x_plugin.runtime.launch import Launch, extent, on_device

# Takes the device and a call's arguments. It may make views of the tensors, and no new ones.
Build = Callable[..., list[Launch]]

_INTERPRETING = interpreting()
# The most that Triton compiles a pointer's alignment for.
_ALIGNMENT = 16


class _Layout(tuple[torch.dtype, torch.Size, tuple[int, ...], int]):
    """A tensor's dtype, shape, strides and misalignment. A named tuple is slower to make."""


class Recorded(NamedTuple):
    kernel: Callable[..., None]
    arguments: list[Any]
    # A pointer's place among those, that of its tensor among the call's, and the bytes into it.
    pointers: list[tuple[int, int, int]]


def run(build: Build, where: torch.device, *arguments: Any) -> None:
    """Run the launches that `build` gives for these arguments, each a tensor or hashable."""
    with on_device(where):
        if _INTERPRETING:
            for launch in build(device_of(where), *arguments):
                launch.run()
        else:
            replay(build, where, device_of(where), arguments)


def replay(build: Build, where: torch.device, device: Device, arguments: tuple[Any, ...]) -> None:
    kinds, addresses = list(arguments), {}
    for index, each in enumerate(arguments):
        if isinstance(each, torch.Tensor):
            addresses[index] = address = each.data_ptr()
            kinds[index] = _Layout((each.dtype, each.shape, each.stride(), address % _ALIGNMENT))
    for kernel, template, pointers in _record(build, where, device, *kinds):
        values = template.copy()
        for place, index, offset in pointers:
            values[place] = addresses[index] + offset
        kernel(*values)


@functools.lru_cache(maxsize=4096)
def _record(build: Build, where: torch.device, device: Device, *kinds: Hashable) -> list[Recorded]:
    """Build and compile one kind of call. `where` is in the key, as each GPU loads its own."""
    stand_ins = [_stand_in(*kind) if isinstance(kind, _Layout) else kind for kind in kinds]
    owners = {
        each.untyped_storage(): (index, each.data_ptr())
        for index, each in enumerate(stand_ins)
        if isinstance(each, torch.Tensor)
    }
    recorded = []
    for launch in build(device, *stand_ins):
        values, pointers = [launch.arguments[name] for name in launch.kernel.arg_names], []
        for place, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                index, start = owners[value.untyped_storage()]
                pointers.append((place, index, value.data_ptr() - start))
        recorded.append(Recorded(launch.compile()[launch.programs, 1, 1], values, pointers))
    return recorded


def _stand_in(
    dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], misalignment: int
) -> torch.Tensor:
    first = misalignment // dtype.itemsize
    memory = torch.empty(first + extent(shape, strides), dtype=dtype, device="meta")
    return memory.as_strided(shape, strides, first)
