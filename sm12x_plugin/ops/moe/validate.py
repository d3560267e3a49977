"""The checks on a MoE call's arguments."""

import math
import numbers
from typing import Any

import torch

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.spec import (
    ACTIVATIONS,
    MAX_EXPERTS,
    MAX_ROUTES,
    MAX_TOP_K,
    MAX_WIDTH,
    Activation,
)
from sm12x_plugin.runtime.arguments import (
    ACTIVATION_DTYPES,
    UnsupportedTypeError,
    UnsupportedValueError,
    expect,
    expect_apart,
    expect_contiguous,
    expect_dense_rows,
    expect_global_scale,
    expect_tensor,
    expect_whole_words,
    expect_within,
    parse_block_shape,
)
from sm12x_plugin.runtime.dtypes import PACKED_SCALES, STORAGE, SWIZZLED_ROWS, scale_dtypes
from sm12x_plugin.runtime.launch import ceil_div

_INDEX_DTYPES = (torch.int32, torch.int64)
_MICROSCALED = [format for format in formats.formats_of("moe") if format.microscaled]
_FIXED_BLOCKS = list(dict.fromkeys(format.block for format in _MICROSCALED))


def parse_format(w2: Any, block_shape: Any, per_token: bool, static: bool) -> WeightFormat:
    """Return the format that the public call's arguments, which are the engines' too, stand for."""
    block = None if block_shape is None else parse_block_shape(block_shape, _FIXED_BLOCKS)
    if by_dtype := {STORAGE[f.element]: f for f in _MICROSCALED if f.block == block}:
        expect_tensor("w2", w2, list(by_dtype))
        return by_dtype[w2.dtype]
    if getattr(w2, "dtype", None) == torch.uint8:
        raise UnsupportedValueError(
            f"block_shape is {block}; expected (1, 32) for MXFP4 or (1, 16) for NVFP4, as w2 holds "
            "four-bit weights"
        )
    if block:
        return formats.FP8_BLOCKS[block]
    dynamic = formats.FP8_CHANNEL if per_token else formats.FP8_TENSOR
    return formats.FP8_STATIC._replace(activations=dynamic.activations) if static else dynamic


def parse_activation(name: Any, limit: Any, alpha: Any, beta: Any) -> Activation:
    if name not in ACTIVATIONS:
        raise UnsupportedValueError(f"activation is {name!r}; expected one of {ACTIVATIONS}")
    given = {}
    for field, value, neutral in (("limit", limit, None), ("alpha", alpha, 1), ("beta", beta, 0)):
        if value is None:
            continue
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise UnsupportedTypeError(
                f"swiglu_{field} is a {type(value).__name__}; expected a number"
            )
        if not math.isfinite(value) or (field == "limit" and float(value) <= 0):
            expected = "a positive, finite number" if field == "limit" else "a finite number"
            raise UnsupportedValueError(f"swiglu_{field} is {value}; expected {expected}")
        if name != "silu" and value != neutral:
            raise UnsupportedValueError(
                f"swiglu_{field} is {value}; expected None with activation {name!r}"
            )
        given[field] = float(value)
    return Activation(name, **given)


def validate(
    layer: MoeWeights, batch: Batch, out: torch.Tensor | None, may_be_packed: bool = False
) -> None:
    """Check what the host can see. The kernels themselves skip ids that are out of range.

    Only an engine's weight scales may be packed.
    """
    x = batch.x
    expect("x", x, ACTIVATION_DTYPES, None, ("M", "H"))
    expect_dense_rows("x", x)
    tokens, hidden = x.shape
    expect_within("x", "columns", hidden, MAX_WIDTH)
    _validate_layer(layer, hidden, x.device, may_be_packed)

    expect("topk_ids", batch.topk_ids, _INDEX_DTYPES, x.device, (tokens, "top_k"))
    expect_within("topk_ids", "columns", batch.topk_ids.shape[1], MAX_TOP_K)
    expect_within("topk_ids", "entries", max(1, batch.topk_ids.numel()), MAX_ROUTES)
    expect_contiguous("topk_ids", batch.topk_ids)
    if batch.topk_weights is not None:
        dtypes = (torch.float32, *ACTIVATION_DTYPES)
        expect("topk_weights", batch.topk_weights, dtypes, x.device, batch.topk_ids.shape)
        expect_contiguous("topk_weights", batch.topk_weights)
    if out is not None:
        expect("out", out, (x.dtype,), x.device, x.shape)
        expect_dense_rows("out", out)
        if tokens > 1 and out.stride(0) < hidden:
            raise UnsupportedValueError(
                f"out has strides {out.stride()}; expected rows that do not overlap"
            )
        # Only x has been read in full by the time that the first result is written.
        for name, tensor in (vars(layer) | batch._asdict() | {"x": None}).items():
            if isinstance(tensor, torch.Tensor):
                expect_apart("out", out, name, tensor)


def _validate_layer(
    layer: MoeWeights, hidden: int, device: torch.device, may_be_packed: bool
) -> None:
    format = layer.format
    expect("w2", layer.w2, (STORAGE[format.element],), device, ("E", hidden, "I"))
    experts, inner = layer.w2.shape[0], format.columns_in(layer.w2.shape[2])
    expect_within("w2", "experts", experts, MAX_EXPERTS)
    expect_within("w2", "columns", inner, MAX_WIDTH)
    for name, columns in (("x", hidden), ("w2", inner)):
        if format.microscaled and format.block and columns % format.block[1]:
            raise UnsupportedValueError(
                f"{name} has {columns} columns; expected a multiple of {format.group}"
            )
    w13_shape = experts, 2 * inner, format.bytes_for(hidden)
    expect("w13", layer.w13, (layer.w2.dtype,), device, w13_shape)
    each = (experts,)
    expect_global_scale(
        "w13_global_scale", layer.w13_global_scale, format, device, each, (experts, 2)
    )
    expect_global_scale("w2_global_scale", layer.w2_global_scale, format, device, each)

    for name, weight, scale, block in (
        ("w13", layer.w13, layer.w13_scale, format.block),
        ("w2", layer.w2, layer.w2_scale, layer.down_block or format.block),
    ):
        expect_dense_rows(name, weight)
        if format.bits < 8:
            expect_whole_words(name, weight)
        _, rows, width = weight.shape
        columns = format.columns_in(width)
        # Offsets within one expert are 32-bit.
        expect_within(name, "bytes an expert", rows * max(width, weight.stride(1)), 2**31 - 1)
        if block is None:
            layouts = [(experts,), (experts, rows), (experts, rows, 1)]
        else:
            layouts = [(experts, ceil_div(rows, block[0]), ceil_div(columns, block[1]))]
        note, dtypes = f" with block_shape={block}", scale_dtypes(format)
        words, rest = divmod(layouts[0][-1], 4)
        if may_be_packed and format.microscaled and scale.dtype == PACKED_SCALES:
            swizzled = experts, ceil_div(rows, SWIZZLED_ROWS), 4, 32, words + bool(rest)
            dtypes = (PACKED_SCALES,)
            layouts = [swizzled] if rest else [swizzled, (experts, rows, words)]
        expect(f"{name}_scale", scale, dtypes, device, *layouts, note=note)

    for name, static in (("a1_scale", layer.a1_scale), ("a2_scale", layer.a2_scale)):
        if static is None:
            continue
        if format.block is not None:
            raise UnsupportedValueError(
                f"{name} is given; expected None, as block_shape scales by group"
            )
        expect(name, static, (torch.float32,), device, (), (1,), (1, 1))
    if layer.expert_map is not None:
        expect("expert_map", layer.expert_map, _INDEX_DTYPES, device, ("global experts",))
        expect_within("expert_map", "entries", layer.expert_map.numel(), MAX_ROUTES)
        expect_contiguous("expert_map", layer.expert_map)
