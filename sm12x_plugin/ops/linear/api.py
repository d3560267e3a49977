"""The public linear calls, and the torch custom ops behind them."""

from collections.abc import Sequence
from typing import Any

import torch

from sm12x_plugin.core.formats import DENSE_FORMATS, MXFP8, PACKED_FORMATS
from sm12x_plugin.ops.base import warm_up
from sm12x_plugin.ops.linear.args import LinearArgs, group_stride
from sm12x_plugin.ops.linear.op import LinearOp, execute, signature
from sm12x_plugin.ops.linear.plan import schedule
from sm12x_plugin.ops.linear.validate import validate
from sm12x_plugin.runtime.arguments import parse_block_shape
from sm12x_plugin.runtime.custom_op import custom_op
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.launch import alignment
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
    """Return x @ weight.T + bias, [..., N], for FP8 weights with block scales.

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
    call = LinearArgs(x, weight, weight_scale, DENSE_FORMATS[block], x_scale, bias, row_scale)
    return _call(call, f"{block[0]}x{block[1]}", out)


def mx_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    *,
    weight_format: str,
    global_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    row_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return x @ weight.T + bias, [..., N], as `fp8_linear` does, for weights of four or six bits.

    Args:
        x: [..., K], bfloat16 or float16. For the MX formats it is quantized to MXFP8. For NVFP4 it
            keeps its 16 bits, except past 64 rows on a card with the FP4 MMA.
        weight: uint8, each row's values packed from the lowest bit up: [N, K / 2], or
            [N, 3 K / 4] for FP6. Rows start on 4 bytes.
        weight_scale: [N, K / 16] e4m3 for NVFP4, and otherwise [N, K / 32] UE8M0.
        weight_format: "nvfp4", "mxfp4", "mxfp6_e2m3" or "mxfp6_e3m2".
        global_scale: For NVFP4, one float32 factor of the weights.
        bias, row_scale, out: As for `fp8_linear`.

    Raises:
        ValueError: An argument is not as described; nothing has been written.
    """
    if not isinstance(weight_format, str) or weight_format not in PACKED_FORMATS:
        raise ValueError(f"weight_format is {weight_format!r}; expected one of {[*PACKED_FORMATS]}")
    format = PACKED_FORMATS[weight_format]
    call = LinearArgs(x, weight, weight_scale, format, None, bias, row_scale, global_scale)
    return _call(call, weight_format, out)


def _call(call: LinearArgs, format: str, out: torch.Tensor | None) -> torch.Tensor:
    validate(call, out)
    if out is None:
        return _linear_op(*call[:3], format, *call[4:])
    _linear_out_op(*call[:3], format, *call[4:], out)
    return out


def _linear(x: Any, weight: Any, scale: Any, format: str, *rest: Any) -> torch.Tensor:
    call = LinearArgs(x, weight, scale, _FORMATS[format], *rest)
    return _run(call, call.new_output(call.natural_dtype))


def _linear_fake(*arguments: Any) -> torch.Tensor:
    call = LinearArgs(*arguments)
    return call.new_output(call.natural_dtype)


def _linear_out(x: Any, weight: Any, scale: Any, format: str, *rest: Any) -> None:
    _run_into(LinearArgs(x, weight, scale, _FORMATS[format], *rest[:-1]), rest[-1])


def _run_into(call: LinearArgs, out: torch.Tensor) -> None:
    memory = out.untyped_storage().data_ptr()
    inputs = (t.untyped_storage().data_ptr() for t in call if isinstance(t, torch.Tensor))
    strides_suffice = out.is_contiguous() or (
        out.dim() == call.weight.dim() and out.stride(-1) == 1
    )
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


_FORMATS = PACKED_FORMATS | {f"{n}x{k}": format for (n, k), format in DENSE_FORMATS.items()}
# The fields of `LinearArgs`, with the format by its name in that table.
_FIELDS = (
    "Tensor x, Tensor weight, Tensor weight_scale, str format, Tensor? x_scale, Tensor? bias, "
    "Tensor? row_scale, Tensor? global_scale"
)
_linear_op = custom_op(f"linear({_FIELDS}) -> Tensor", _linear, _linear_fake)
_linear_out_op = custom_op(
    f"linear_out({_FIELDS}, Tensor(a!) out) -> ()", _linear_out, lambda *_: None
)
