"""Argument checks. Each error names the argument, what it is and what was expected."""

from collections.abc import Sequence
from typing import Any

import torch

from sm12x_plugin.core.formats import BLOCK_SIZES, Block, WeightFormat
from sm12x_plugin.runtime.dtypes import holds_words
from sm12x_plugin.runtime.launch import extent


class UnsupportedError(Exception):
    pass


class UnsupportedTypeError(UnsupportedError, TypeError, ValueError):
    """Is a ValueError too, so that a caller may catch all bad input as that."""


class UnsupportedValueError(UnsupportedError, ValueError):
    pass


ACTIVATION_DTYPES = (torch.bfloat16, torch.float16)


def parse_block_shape(block_shape: Any, others: Sequence[Any] = ()) -> Block:
    """Return two sides of an FP8 block, or one of the other blocks. Raises for anything else."""
    block = tuple(block_shape) if isinstance(block_shape, Sequence) else ()
    if len(block) != 2 or not (block in others or all(size in BLOCK_SIZES for size in block)):
        expected = ", or ".join([f"two sizes from {BLOCK_SIZES}", *map(str, others)])
        raise UnsupportedValueError(f"block_shape is {block_shape!r}; expected {expected}")
    return int(block[0]), int(block[1])


def expect_tensor(name: str, tensor: Any, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedTypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise UnsupportedTypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")


def expect(
    name: str,
    tensor: Any,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
    *shapes: Sequence[int | str],
    note: str = "",
) -> None:
    """Check a tensor's dtype, device and shape. A string in a shape stands for any size."""
    expect_tensor(name, tensor, dtypes)
    if device is not None and tensor.device != device:
        raise UnsupportedValueError(f"{name} is on {tensor.device}; expected {device}, where x is")
    if not any(_matches(tensor.shape, shape) for shape in shapes):
        expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise UnsupportedValueError(
            f"{name} has shape {list(tensor.shape)}; expected {expected}{note}"
        )


def _matches(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    return len(actual) == len(shape) and all(
        isinstance(wanted, str) or size == wanted
        for size, wanted in zip(actual, shape, strict=True)
    )


def expect_dense_rows(name: str, tensor: torch.Tensor) -> None:
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel():
        raise UnsupportedValueError(
            f"{name} has strides {tensor.stride()}; expected a last stride of 1"
        )


def expect_contiguous(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous():
        raise UnsupportedValueError(
            f"{name} has strides {tensor.stride()}; expected it to be contiguous"
        )


def expect_whole_words(name: str, tensor: torch.Tensor) -> None:
    if not holds_words(tensor):
        raise UnsupportedValueError(
            f"{name} has a misaligned row; expected each to start on 4 bytes"
        )


def expect_global_scale(
    name: str, scale: Any, format: WeightFormat, device: torch.device, *shapes: Sequence[int]
) -> None:
    if format.is_nvfp4:
        expect(name, scale, (torch.float32,), device, *shapes)
    elif scale is not None:
        raise UnsupportedValueError(f"{name} is given; expected None, as {format.title} has none")


def expect_apart(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if tensor.untyped_storage() is not other.untyped_storage():
        return
    starts = [each.data_ptr() for each in (tensor, other)]
    ends = [
        each.data_ptr() + extent(each.shape, each.stride()) * each.itemsize
        for each in (tensor, other)
    ]
    if tensor.numel() and max(starts) < min(ends):
        raise UnsupportedValueError(f"{name} overlaps {other_name}; expected memory of its own")


def expect_within(name: str, what: str, count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise UnsupportedValueError(f"{name} has {count} {what}; expected 1 to {most}")
