"""The launches that compute a call under a plan."""

from typing import Any, NamedTuple

import torch

from sm12x_plugin.kernels.quantize import quantize
from sm12x_plugin.kernels.quantize_nvfp4 import quantize_nvfp4
from sm12x_plugin.ops.linear import kernels
from sm12x_plugin.ops.linear.args import LinearArgs, group_stride
from sm12x_plugin.ops.linear.plan import Plan, product_columns
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.dtypes import FP8, as_kernel_argument, as_words
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain

_SUM_BLOCK = 256


class Scratch(NamedTuple):
    # x with its groups as rows, which may be a copy, and then quantized. None if it is read as is.
    rows: Any
    values: Any
    scales: Any
    global_scales: Any
    # Each part's sums, if K is split between programs.
    partials: torch.Tensor | None


def scratch_for(call: LinearArgs, out: torch.Tensor, plan: Plan) -> Scratch:
    x, (tokens, groups, k) = call.x, call.x.shape
    parts = ceil_div(k, plan.span(k))
    partials = x.new_empty(size=(parts, *out.shape), dtype=torch.float32) if parts > 1 else None
    format = plan.multiplies(call.format)
    if call.x_scale is not None or format.keeps_activations:
        return Scratch(None, None, None, None, partials)
    size, global_scales = (tokens, groups, ceil_div(k, call.spec.block[1])), None
    if format.microscaled:
        scales = x.new_empty(size=size, dtype=torch.uint8)
    else:  # By column, so that a tile's scales for one step lie side by side.
        scales = x.new_empty_strided(size, (groups, 1, tokens * groups), dtype=torch.float32)
    if format.is_nvfp4:
        values = x.new_empty(size=(tokens, groups, format.bytes_for(k)), dtype=torch.uint8)
        global_scales = x.new_empty(size=(tokens * groups,), dtype=torch.float32)
    else:
        values = x.new_empty(size=x.shape, dtype=torch.bfloat16 if format.is_in_bf16 else FP8)
    return Scratch(x.flatten(0, 1), values, scales, global_scales, partials)


def launches(
    call: LinearArgs, out: torch.Tensor, plan: Plan, device: Device, scratch: Scratch | None = None
) -> list[Launch]:
    """Return the launches that write a call's result to `out`, which is [T, G, N]."""
    x, x_scale, steps = call.x, call.x_scale, []
    spec, scratch = call.spec, scratch or scratch_for(call, out, plan)
    tokens, (n, k, _, groups), format = len(x), spec, plan.multiplies(spec.format)
    if scratch.rows is not None:
        x, x_scale = scratch.values, scratch.scales
        steps.append(
            quantize_nvfp4(scratch.rows, x, x_scale, scratch.global_scales)
            if format.is_nvfp4
            else quantize(scratch.rows, x, x_scale, format, scales_by_column=not format.microscaled)
        )
    for_kernel = as_words if format.microscaled else as_kernel_argument
    x_scale, w_scale = (
        None if x_scale is None else for_kernel(x_scale),
        for_kernel(call.weight_scale),
    )
    x_scale_strides = (0, 0, 0) if x_scale is None else x_scale.stride()
    block_k = product_columns(spec, plan)

    span = plan.span(k)
    parts = ceil_div(k, span)
    output = dict(
        partials=scratch.partials,
        out=out,
        out_stride_t=out.stride(0),
        out_stride_g=group_stride(out),
        bias=call.bias,
        row_scale=call.row_scale,
        tokens=tokens,
        N=n,
        GROUPS=groups,
    )
    product = dict(
        output,
        a=x,
        a_stride_t=x.stride(0),
        a_stride_g=group_stride(x),
        a_scales=x_scale,
        a_scale_stride_t=x_scale_strides[0],
        a_scale_stride_g=x_scale_strides[1],
        a_scale_stride_k=x_scale_strides[2],
        a_global_scales=scratch.global_scales,
        w=call.weight,
        w_stride_g=call.weight.stride(0) if groups > 1 else 0,
        w_scales=w_scale,
        w_scale_stride_g=w_scale.stride(0),
        w_scale_stride_n=w_scale.stride(1),
        w_scale_stride_k=w_scale.stride(-1),
        w_global_scale=call.global_scale,
        W_STRIDE_N=call.weight.stride(1),
        K=k,
        SCALE_ROWS=spec.block[0],
        SWIZZLED=call.is_swizzled,
        FORMAT=format.kernel,
        GROUP=spec.block[1],
        BLOCK_M=plan.m,
        BLOCK_N=plan.n,
        BLOCK_K=block_k,
        UNROLL=plan.k // block_k,
        SPAN=span,
        LANES=plan.lanes,
        BAND=plan.band,
        STAGES=plan.stages,
        SCALED_MMA=plan.block_scaled_mma,
        WEIGHTS_FIRST=plan.m < 64 or format.is_in_bf16,
        num_warps=plan.warps,
        num_stages=plan.stages,
        maxnreg=plan.registers,
    )
    tiles = ceil_div(tokens, plan.m * plan.band) * plan.band * groups * ceil_div(n, plan.n)
    steps.append(Launch(kernels.linear_kernel, tiles * parts, product))
    if parts > 1:
        programs = tokens * groups * ceil_div(n, _SUM_BLOCK)
        arguments = dict(output, PARTS=parts, BLOCK=_SUM_BLOCK, num_warps=2)
        steps.append(Launch(kernels.sum_parts_kernel, programs, arguments))
    return chain(steps, device)
