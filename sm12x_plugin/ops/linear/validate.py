"""The checks on a linear call's arguments. They trace, with symbolic batch sizes."""

import math
from typing import Any

import torch

from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.linear.spec import MAX_LINEAR_ROWS, MAX_LINEAR_WIDTH
from sm12x_plugin.runtime.arguments import (
    ACTIVATION_DTYPES,
    UnsupportedValueError,
    expect,
    expect_dense_rows,
    expect_global_scale,
    expect_tensor,
    expect_within,
)
from sm12x_plugin.runtime.dtypes import FP8, PACKED_SCALES, SWIZZLED_ROWS, scale_dtypes
from sm12x_plugin.runtime.launch import ceil_div

_FLOAT_DTYPES = (torch.float32, *ACTIVATION_DTYPES)


def validate(call: LinearArgs, out: torch.Tensor | None, may_be_packed: bool = False) -> None:
    """Check a call in its public shapes. Only an engine's scales may be packed."""
    x, weight, weight_scale, format, x_scale, bias, row_scale, global_scale = call
    if format.bits == 8:
        expect_tensor("x", x, (*ACTIVATION_DTYPES, FP8))
        expect("weight", weight, (FP8,), x.device, ("N", "K"), ("G", "N", "K"))
    else:
        expect_tensor("x", x, ACTIVATION_DTYPES)
        expect("weight", weight, (torch.uint8,), x.device, ("N", f"K * {format.bits} / 8"))
    expect_global_scale("global_scale", global_scale, format, x.device, (), (1,), (1, 1))
    *groups, n, width = weight.shape
    k = format.columns_in(width)
    expect_within("weight", "rows", n, MAX_LINEAR_WIDTH)
    expect_within("weight", "columns", k, MAX_LINEAR_WIDTH)
    expect_within("weight", "groups", math.prod(groups), MAX_LINEAR_WIDTH)
    expect_within("weight", "bytes a row", max(1, weight.stride(-2)), MAX_LINEAR_WIDTH)
    expect_dense_rows("weight", weight)
    block = format.block or (1, k)
    blocks, note = (ceil_div(n, block[0]), ceil_div(k, block[1])), f" with block_shape={block}"
    note = note if format.bits == 8 else f" for {format.title}"
    if format.microscaled and width % format.bytes_for(block[1]):
        raise UnsupportedValueError(
            f"weight has {k} columns; expected a multiple of {block[1]}{note}"
        )

    def expect_scales(name: str, scale: Any, *rows: int) -> None:
        dtypes, columns = scale_dtypes(format), blocks[1]
        if may_be_packed and getattr(scale, "dtype", None) == PACKED_SCALES:
            dtypes, columns = (PACKED_SCALES,), ceil_div(columns, 4)
        expect(name, scale, dtypes, x.device, (*rows, columns), note=note)

    is_swizzled = may_be_packed and format.microscaled and call.is_swizzled
    scale_rows = (ceil_div(n, SWIZZLED_ROWS), 4, 32) if is_swizzled else blocks[:1]
    expect_scales("weight_scale", weight_scale, *groups, *scale_rows)

    if x.dim() <= len(groups) or tuple(x.shape[-1 - len(groups) :]) != (*groups, k):
        expected = ", ".join(map(str, ["...", *groups, k]))
        raise UnsupportedValueError(
            f"x has shape {list(x.shape)}; expected [{expected}], to match weight"
        )
    rows = tuple(x.shape[:-1])
    if math.prod(rows) > MAX_LINEAR_ROWS:
        raise UnsupportedValueError(
            f"x has {math.prod(rows)} rows; expected at most {MAX_LINEAR_ROWS}"
        )
    if x.dtype == FP8:
        expect_scales("x_scale", x_scale, *rows)
    elif x_scale is not None:
        raise UnsupportedValueError(
            f"x_scale is given; expected None, as x is {x.dtype} and not yet FP8"
        )
    # A row's scales lie a stride apart, which is the count of rows for those made here.
    scale_stride = math.prod(rows) if x_scale is None else x_scale.stride(-1)
    if scale_stride * blocks[1] >= 2**31:
        raise UnsupportedValueError(
            f"x's scales span {scale_stride * blocks[1]} values; expected under 2^31"
        )
    if bias is not None:
        expect("bias", bias, _FLOAT_DTYPES, x.device, (*groups, n))
    if row_scale is not None:
        layouts = rows, (*rows, 1), (math.prod(rows),)
        expect("row_scale", row_scale, _FLOAT_DTYPES, x.device, *layouts)
    if out is not None:
        expect(
            "out", out, ACTIVATION_DTYPES if x.dtype == FP8 else (x.dtype,), x.device, (*rows, n)
        )
        _expect_no_overlap(out)


def _expect_no_overlap(out: torch.Tensor) -> None:
    if out.is_contiguous():
        return
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach:
            raise UnsupportedValueError(
                f"out has strides {out.stride()}; expected rows that do not overlap"
            )
        reach += stride * (size - 1)
