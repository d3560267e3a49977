"""Quantize rows of activations to e4m3, with a scale for each group or each row."""

import torch
import triton
import triton.language as tl

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.kernels.loads import as_float
from sm12x_plugin.kernels.mx_bf16 import in_fp4_order
from sm12x_plugin.kernels.mxfp4 import evens_first
from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.runtime import dtypes
from sm12x_plugin.runtime.launch import Launch, ceil_div, next_power_of_2

_FP8_MAX = tl.constexpr(dtypes.FP8_MAX)
_SMALLEST_AMAX = tl.constexpr(dtypes.SMALLEST_AMAX)
_VALUES_PER_PROGRAM = 2048

# The most partial maxima that a tensor-wide scale is taken from.
MAX_MAXIMA = 512


@triton.jit
def _scale_for(amax: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.maximum(amax, _SMALLEST_AMAX), _FP8_MAX)


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return x / scale, rounded as IEEE rounds it. `div_rn` takes a slow path for every zero."""
    reciprocal = tl.div_rn(1.0, scale)
    estimate = x * reciprocal
    return tl.fma(tl.fma(-estimate, scale, x), reciprocal, estimate)


@triton.jit
def exponent_above(scale: tl.tensor) -> tl.tensor:
    """Return the exponent of the next power of two, biased as in float32 and in UE8M0."""
    return (scale.to(tl.uint32, bitcast=True) + 0x7FFFFF) >> 23


@triton.jit(do_not_specialize=["rows", "num_maxima"], do_not_specialize_on_alignment=["static"])
def quantize_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    static: tl.tensor,
    maxima: tl.tensor,
    num_maxima: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS_PER_PROGRAM: tl.constexpr,
    MAX_MAXIMA: tl.constexpr,
    SCALES_BY_COLUMN: tl.constexpr,
    UE8M0: tl.constexpr,
    FORMAT: tl.constexpr,
    KEEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    GROUPS_PER_ROW: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = tl.program_id(0).to(tl.int64) * GROUPS_PER_PROGRAM + tl.arange(0, GROUPS_PER_PROGRAM)
    row = (group // GROUPS_PER_ROW)[:, None]
    column = (group % GROUPS_PER_ROW).to(tl.int32)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = (row < rows) & (column < WIDTH)

    await_previous(PDL)
    x = tl.load(source + row * source_stride + column, mask=inside, other=0.0).to(tl.float32)
    if static is not None:
        scale = tl.load(static) + tl.zeros((GROUPS_PER_PROGRAM, 1), tl.float32)
        bound = scale * _FP8_MAX
        x = tl.clamp(x, -bound, bound, propagate_nan=tl.PropagateNan.ALL)
    elif maxima is not None:
        part = tl.arange(0, MAX_MAXIMA)
        amax = tl.max(tl.load(maxima + part, mask=part < num_maxima, other=0.0))
        scale = _scale_for(amax) + tl.zeros((GROUPS_PER_PROGRAM, 1), tl.float32)
    else:
        scale = _scale_for(tl.max(tl.abs(x), axis=1, keep_dims=True))
    if UE8M0:
        scale = exponent_above(scale)
        quantized = (x * ((254 - scale) << 23).to(tl.float32, bitcast=True)).to(tl.float8e4nv)
    else:
        quantized = divide(x, scale).to(tl.float8e4nv)
    if values.dtype.element_ty == tl.bfloat16:
        quantized = (quantized.to(tl.float32) * as_float(scale.to(tl.uint8))).to(tl.bfloat16)
    if FORMAT == "mxfp4":
        quantized = evens_first(quantized, GROUP)
    elif FORMAT == "mxfp4_bf16":
        quantized = in_fp4_order(quantized)
    POLICY: tl.constexpr = "evict_last" if KEEP else ""
    tl.store(values + row * WIDTH + column, quantized, mask=inside, eviction_policy=POLICY)
    position = group[:, None] % GROUPS_PER_ROW * rows + row if SCALES_BY_COLUMN else group[:, None]
    tl.store(value_scales + position, scale, mask=row < rows)


def quantize(
    source: torch.Tensor,
    values: torch.Tensor,
    value_scales: torch.Tensor,
    format: WeightFormat,
    *,
    static: torch.Tensor | None = None,
    maxima: torch.Tensor | None = None,
    scales_by_column: bool = False,
    keep: bool = False,
) -> Launch:
    """Fill `values` and `value_scales` as a product with weights in this format needs them.

    The scale is `static` if given, else comes from the largest of `maxima` if given, else
    from the values that share it. `scales_by_column` stores them as [groups, rows].
    `values` of bfloat16 get the quantized values times their scales.
    `keep` asks L2 to hold the values while weights stream past, until they are overwritten.
    """
    rows, width = source.shape
    group = format.group or next_power_of_2(width)
    groups_per_program = max(1, _VALUES_PER_PROGRAM // group)
    return Launch(
        quantize_kernel,
        ceil_div(rows * ceil_div(width, group), groups_per_program),
        dict(
            source=source,
            source_stride=source.stride(0),
            values=values,
            value_scales=value_scales,
            static=static,
            maxima=maxima,
            num_maxima=0 if maxima is None else maxima.numel(),
            rows=rows,
            WIDTH=width,
            GROUP=group,
            GROUPS_PER_PROGRAM=groups_per_program,
            MAX_MAXIMA=MAX_MAXIMA,
            SCALES_BY_COLUMN=scales_by_column,
            UE8M0=format.activation_scale == "ue8m0",
            FORMAT=format.kernel,
            KEEP=keep,
            num_warps=min(16, max(4, group // 512)),
        ),
    )
