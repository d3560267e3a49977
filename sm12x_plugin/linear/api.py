"""The public linear call, and the torch custom ops behind it."""

from collections.abc import Sequence
from typing import Any

import torch

from sm12x_plugin.core.formats import DENSE_FORMATS, MXFP8
from sm12x_plugin.linear.args import LinearArgs, group_stride
from sm12x_plugin.linear.op import LinearOp, execute, signature
from sm12x_plugin.linear.plan import schedule
from sm12x_plugin.linear.validate import validate
from sm12x_plugin.runtime.arguments import parse_block_shape
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.launch import alignment
from sm12x_plugin.runtime.op import custom_op, warm_up
from sm12x_plugin.runtime.schedules import plan_at


def fp8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    *,
    block_shape: Sequence[int] = (128, 128),
    x_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    row_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, [..., N], for FP8 weights with block scales.

    With a weight of [G, N, K], x is [..., G, K] and each group has its own product. The first
    call for a layer compiles the kernels for every batch size. Results repeat bit for bit, and
    the call can be captured in a CUDA graph or traced by `torch.compile`.

    Args:
        x: [..., K]. bfloat16 or float16, which is quantized in groups of a block's columns; or
            e4m3, with `x_scale`.
        weight: [N, K] or [G, N, K], e4m3.
        weight_scale: float32 or UE8M0, one for each block of `weight`.
        block_shape: The rows and columns that share a weight scale, each 128, 64 or 32. Or
            (1, 32), for MXFP8: all scales are then UE8M0, and K is a multiple of 32.
        x_scale: float32 or UE8M0, [..., ceil(K / block columns)].
        bias: [N] or [G, N].
        row_scale: One factor for each row of x. It multiplies the rounded result, and the
            product is rounded again, as a separate multiplication would be.
        out: Where to write the result. For an e4m3 x its dtype sets the result's, which is
            otherwise bfloat16.

    Raises:
        TypeError, ValueError: An argument is not as described; nothing has been written.
    """
    block = parse_block_shape(block_shape, [MXFP8.block])
    validate(
        LinearArgs(x, weight, weight_scale, DENSE_FORMATS[block], x_scale, bias, row_scale), out
    )
    arguments = x, weight, weight_scale, list(block), x_scale, bias, row_scale
    if out is None:
        return _linear_op(*arguments)
    _linear_out_op(*arguments, out)
    return out


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    block: list[int],
    x_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    row_scale: torch.Tensor | None,
) -> torch.Tensor:
    call = LinearArgs(
        x, weight, weight_scale, DENSE_FORMATS[block[0], block[1]], x_scale, bias, row_scale
    )
    return _run(call, call.new_output(call.natural_dtype))


def _linear_fake(*arguments: Any) -> torch.Tensor:
    call = LinearArgs(*arguments)
    return call.new_output(call.natural_dtype)


def _linear_out(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    block: list[int],
    x_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    row_scale: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    call = LinearArgs(
        x, weight, weight_scale, DENSE_FORMATS[block[0], block[1]], x_scale, bias, row_scale
    )
    memory = out.untyped_storage().data_ptr()
    inputs = (t.untyped_storage().data_ptr() for t in call if isinstance(t, torch.Tensor))
    strides_suffice = out.is_contiguous() or (out.dim() == weight.dim() and out.stride(-1) == 1)
    if strides_suffice and memory not in inputs:
        _run(call, out)
    else:
        out.copy_(_run(call, call.new_output(out.dtype)))


def _run(call: LinearArgs, out: torch.Tensor) -> torch.Tensor:
    device = device_of(out.device)
    if out.numel():
        call = call.as_grouped()
        rows = out.view(*call.x.shape[:2], -1)
        key = signature(call, out.dtype), alignment(rows), group_stride(rows) % 16 == 0
        warm_up(key, lambda: LinearOp(call, out.dtype, rows), out.device)
        execute(call, rows, plan_at(schedule(call.spec, device), len(rows)))
    return out


_linear_op = custom_op("fp8_linear", _linear, _linear_fake)
_linear_out_op = custom_op("fp8_linear_out", _linear_out, lambda *_: None, mutates=("out",))
