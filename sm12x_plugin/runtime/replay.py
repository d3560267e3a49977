"""Runs an op's launches. Triton's own dispatch would cost an eager call more than its kernels do.

The first call of a kind builds the launches on stand-ins for its tensors, and notes where in them
each pointer lies. Later calls only add those offsets to their own tensors' addresses.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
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


class Template(NamedTuple):
    """A kernel's arguments, or the fields of one that is a tuple."""

    values: list[Any]
    # A pointer's place among those, that of its tensor among the call's, and the bytes into it.
    pointers: list[tuple[int, int, int]]
    tuples: list[tuple[int, "Template"]]

    def filled(self, addresses: dict[int, int]) -> list[Any]:
        values = self.values.copy()
        for place, index, offset in self.pointers:
            values[place] = addresses[index] + offset
        for place, fields in self.tuples:
            values[place] = tuple(fields.filled(addresses))
        return values


Recorded = tuple[Callable[..., None], Template]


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
    for kernel, template in _record(build, where, device, *kinds):
        kernel(*template.filled(addresses))


@functools.lru_cache(maxsize=4096)
def _record(build: Build, where: torch.device, device: Device, *kinds: Hashable) -> list[Recorded]:
    """Build and compile one kind of call. `where` is in the key, as each GPU loads its own."""
    stand_ins = [_stand_in(*kind) if isinstance(kind, _Layout) else kind for kind in kinds]
    owners = {
        each.untyped_storage(): (index, each.data_ptr())
        for index, each in enumerate(stand_ins)
        if isinstance(each, torch.Tensor)
    }

    def template_of(values: Sequence[Any]) -> Template:
        template = Template(list(values), [], [])
        for place, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                index, start = owners[value.untyped_storage()]
                template.pointers.append((place, index, value.data_ptr() - start))
            elif isinstance(value, tuple) and any(isinstance(v, torch.Tensor) for v in value):
                template.tuples.append((place, template_of(value)))
        return template

    return [
        (
            launch.compile()[launch.programs, 1, 1],
            template_of([launch.arguments[name] for name in launch.kernel.arg_names]),
        )
        for launch in build(device, *stand_ins)
    ]


def _stand_in(
    dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], misalignment: int
) -> torch.Tensor:
    first = misalignment // dtype.itemsize
    memory = torch.empty(first + extent(shape, strides), dtype=dtype, device="meta")
    return memory.as_strided(shape, strides, first)
