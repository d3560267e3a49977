"""Argument checks. Each error names the argument, what it is and what was expected."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from sm12x_plugin.common.launch import ceil_div
from sm12x_plugin.common.limits import BLOCK_SIZES, MAX_EXPERTS, MAX_ROUTES, MAX_TOP_K, MAX_WIDTH
from sm12x_plugin.common.scales import FP8, SCALE_DTYPES
from sm12x_plugin.moe.layer import ACTIVATIONS, Activation, Batch, Layer

ACTIVATION_DTYPES = (torch.bfloat16, torch.float16)
_INDEX_DTYPES = (torch.int32, torch.int64)


def parse_block_shape(block_shape: Any) -> tuple[int, int] | None:
    if block_shape is None:
        return None
    is_pair = isinstance(block_shape, Sequence) and len(block_shape) == 2
    if not is_pair or any(size not in BLOCK_SIZES for size in block_shape):
        raise ValueError(f"block_shape is {block_shape!r}; expected two sizes from {BLOCK_SIZES}")
    return int(block_shape[0]), int(block_shape[1])


def parse_activation(name: Any, limit: Any, alpha: Any, beta: Any) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation is {name!r}; expected one of {ACTIVATIONS}")
    given = {}
    for field, value, neutral in (("limit", limit, None), ("alpha", alpha, 1), ("beta", beta, 0)):
        if value is None:
            continue
        if not isinstance(value, numbers.Real):
            raise TypeError(f"swiglu_{field} is a {type(value).__name__}; expected a number")
        if not math.isfinite(value) or (field == "limit" and float(value) <= 0):
            expected = "a positive, finite number" if field == "limit" else "a finite number"
            raise ValueError(f"swiglu_{field} is {value}; expected {expected}")
        if name != "silu" and value != neutral:
            raise ValueError(f"swiglu_{field} is {value}; expected None with activation {name!r}")
        given[field] = float(value)
    return Activation(name, **given)


def validate(layer: Layer, batch: Batch, out: torch.Tensor | None) -> None:
    """Check what the host can see. The kernels themselves skip ids that are out of range."""
    x = batch.x
    _expect("x", x, ACTIVATION_DTYPES, None, ("M", "H"))
    _expect_dense_rows("x", x)
    tokens, hidden = x.shape
    _expect_within("x", "columns", hidden, MAX_WIDTH)
    _validate_layer(layer, hidden, x.device)

    _expect("topk_ids", batch.topk_ids, _INDEX_DTYPES, x.device, (tokens, "top_k"))
    _expect_within("topk_ids", "columns", batch.topk_ids.shape[1], MAX_TOP_K)
    _expect_within("topk_ids", "entries", max(1, batch.topk_ids.numel()), MAX_ROUTES)
    _expect_contiguous("topk_ids", batch.topk_ids)
    if batch.topk_weights is not None:
        dtypes = (torch.float32, *ACTIVATION_DTYPES)
        _expect("topk_weights", batch.topk_weights, dtypes, x.device, batch.topk_ids.shape)
        _expect_contiguous("topk_weights", batch.topk_weights)
    if out is not None:
        _expect("out", out, (x.dtype,), x.device, x.shape)
        _expect_dense_rows("out", out)
        if tokens > 1 and out.stride(0) < hidden:
            raise ValueError(f"out has strides {out.stride()}; expected rows that do not overlap")


def _validate_layer(layer: Layer, hidden: int, device: torch.device) -> None:
    _expect("w2", layer.w2, (FP8,), device, ("E", hidden, "I"))
    experts, _, inner = layer.w2.shape
    _expect_within("w2", "experts", experts, MAX_EXPERTS)
    _expect_within("w2", "columns", inner, MAX_WIDTH)
    _expect("w13", layer.w13, (FP8,), device, (experts, 2 * inner, hidden))

    for name, weight, scale in (
        ("w13", layer.w13, layer.w13_scale),
        ("w2", layer.w2, layer.w2_scale),
    ):
        _expect_dense_rows(name, weight)
        _, rows, columns = weight.shape
        # Offsets within one expert are 32-bit.
        _expect_within(name, "bytes an expert", rows * max(columns, weight.stride(1)), 2**31 - 1)
        if layer.block is None:
            layouts = [(experts,), (experts, rows), (experts, rows, 1)]
        else:
            layouts = [(experts, ceil_div(rows, layer.block[0]), ceil_div(columns, layer.block[1]))]
        note = f" with block_shape={layer.block}"
        _expect(f"{name}_scale", scale, SCALE_DTYPES, device, *layouts, note=note)

    for name, static in (("a1_scale", layer.a1_scale), ("a2_scale", layer.a2_scale)):
        if static is None:
            continue
        if layer.block is not None:
            raise ValueError(f"{name} is given; expected None, as block_shape scales by group")
        _expect(name, static, (torch.float32,), device, (), (1,), (1, 1))
    if layer.expert_map is not None:
        _expect("expert_map", layer.expert_map, _INDEX_DTYPES, device, ("global experts",))
        _expect_within("expert_map", "entries", layer.expert_map.numel(), MAX_ROUTES)
        _expect_contiguous("expert_map", layer.expert_map)


def _expect(
    name: str,
    tensor: Any,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
    *shapes: Sequence[int | str],
    note: str = "",
) -> None:
    """A string in a shape names a size that may be anything."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}, where x is")
    if not any(_matches(tensor.shape, shape) for shape in shapes):
        expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}{note}")


def _matches(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    return len(actual) == len(shape) and all(
        isinstance(wanted, str) or size == wanted
        for size, wanted in zip(actual, shape, strict=True)
    )


def _expect_dense_rows(name: str, tensor: torch.Tensor) -> None:
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel():
        raise ValueError(f"{name} has strides {tensor.stride()}; expected a last stride of 1")


def _expect_contiguous(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}; expected it to be contiguous")


def _expect_within(name: str, what: str, count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise ValueError(f"{name} has {count} {what}; expected 1 to {most}")
