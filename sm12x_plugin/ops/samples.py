"""Makes up quantized weights and activations: normal ones to time, and exact ones to check.

Exact values use every FP8 and FP4 code, and their products still sum exactly. Such a value is an
integer of four bits times a power of two. Each column of the activations has its own power, and
the weights' makes up for it. So the products under one scale are integers in one unit, and a few
hundred of them fit the 14 bits that the narrowest tensor cores keep.
"""

import math
import statistics
from typing import Any

import torch

from sm12x_plugin.core.formats import NVFP4, WeightFormat
from sm12x_plugin.ops.reference import code_values, recut
from sm12x_plugin.runtime.dtypes import FP4_MAX, FP8, FP8_MAX, PACKED_SCALES
from sm12x_plugin.runtime.launch import ceil_div

# With these, the integers reach 448, the subnormals and all between.
_EXPONENTS = (5, -9, 1, -5, -2)
_BY_COLUMN = (5, 1, 5, -2, 5, -5, 5, -9)
_MOST_TERMS = 256
# An element's least and greatest exponent, and about the size of its integers.
_ELEMENTS = {"e4m3": (-9, 5, 7.0), "e2m1": (0, 0, 1.7), "e2m3": (0, 0, 2.0), "e3m2": (0, 0, 5.0)}
_ROWS_AT_ONCE = 1024
_NVFP4_GROUP = NVFP4.group or 0
# The activations' scale, or about that.
UNIT = 2.0**-5
_SPREAD = FP8_MAX / 4


def fill_matrix(
    format: WeightFormat,
    generator: torch.Generator,
    values: Any,
    scale: Any,
    global_scale: Any = None,
    *,
    turn: int = 0,
    for_exact_activations: bool = True,
) -> None:
    """Fill in an exact matrix. Those with few scales cover the exponents between them, by `turn`.

    Sums with `exact_activations` come to about 4, so some reach the limits that models set.
    """
    is_swizzled = scale.dim() > values.dim()
    rows = scale.flatten(0, -2) if is_swizzled else scale  # Of swizzled scales, a copy.
    own = rows[: len(values)] if is_swizzled else rows
    if format.is_nvfp4:
        factors = _fill_nvfp4(generator, values, global_scale, turn, for_exact_activations)
    else:
        factors = _fill(format, generator, values, own.dim() > 0, turn, for_exact_activations)
    if scale.dtype == PACKED_SCALES:
        factors = torch.nn.functional.pad(factors, (0, -factors.shape[1] % 4), value=1)
    own.copy_(scales_as(format, scale.dtype, factors).view(own.shape))
    if is_swizzled:
        scale.copy_(rows.view(scale.shape))


def _fill(
    format: WeightFormat,
    generator: torch.Generator,
    values: torch.Tensor,
    is_by_row: bool,
    turn: int,
    for_exact_activations: bool,
) -> torch.Tensor:
    """Fill in exact values, and return their scales."""
    device, (least, greatest, size) = values.device, _ELEMENTS[format.element]
    rows, columns = len(values), format.columns_in(values.shape[1])
    down, across = format.block or (1 if is_by_row else rows, columns)
    grid = ceil_div(rows, down), ceil_div(columns, across)
    order = torch.randperm(math.prod(grid), generator=generator, device=device).view(grid)
    exponents = _pick(_EXPONENTS, order + turn)
    if for_exact_activations:
        exponents, by_column = exponents + greatest, _column_exponents(columns, device)
        size *= 2 * UNIT * math.sqrt(columns if format.group else min(columns, _MOST_TERMS))
    else:
        exponents, by_column = exponents.clamp(least, greatest), torch.zeros(1, device=device)
        size *= math.sqrt(columns)

    column_cells = torch.arange(columns, device=device) // across
    for first in range(0, rows, _ROWS_AT_ONCE):
        part = values[first : first + _ROWS_AT_ONCE]
        row_cells = torch.arange(first, first + len(part), device=device) // down
        own = exponents[row_cells][:, column_cells] - by_column
        exists = (own >= least) & (own <= greatest)
        if format.element == "e4m3":
            integers = _integers(-15, 15, own.shape, generator) * exists
            part.copy_((integers * own.exp2()).clamp(-FP8_MAX, FP8_MAX))
        else:
            codes = _integers(0, 2**format.bits - 1, own.shape, generator) * exists
            part.copy_(recut(codes, format.bits, 8))
    return _uniform(0.5, 1.5, grid, generator) / (size * exponents.exp2())


def _fill_nvfp4(
    generator: torch.Generator,
    values: torch.Tensor,
    global_scale: torch.Tensor,
    turn: int,
    for_exact_activations: bool,
) -> torch.Tensor:
    """Fill in values, and return scales that make up for the powers of the activations' groups."""
    values.copy_(torch.empty_like(values).random_(generator=generator))
    rows, groups = len(values), NVFP4.columns_in(values.shape[1]) // _NVFP4_GROUP
    if for_exact_activations:
        exponents, size = -4 - _group_exponents(groups, values.device), 2**-4 * 6.5 * UNIT
    else:
        exponent = _EXPONENTS[turn % len(_EXPONENTS)]
        exponents, size = torch.tensor(float(exponent)), 2.0**exponent
    # With the root mean squares of e2m1's values and of the scales' integers.
    size *= 2.9 * 9 * math.sqrt(groups * _NVFP4_GROUP)
    global_scale.copy_(_uniform(0.5, 1.5, global_scale.shape, generator) / size)
    return (_integers(1, 15, (rows, groups), generator) * exponents.exp2()).clamp(max=FP8_MAX)


def poisoned_like(like: torch.Tensor | None, device: torch.device) -> Any:
    """Return a tensor with the same strides, which kernels are compiled for, full of NaN."""
    if like is None:
        return None
    strides = torch.empty(like.shape, device="meta").stride() if 0 in like.stride() else None
    tensor = torch.empty_strided(
        like.shape, strides or like.stride(), dtype=like.dtype, device=device
    )
    torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage()).fill_(0xFF)
    return tensor


def scales_as(format: WeightFormat, dtype: torch.dtype, scale: torch.Tensor) -> torch.Tensor:
    """Round scales to what the format and dtype hold. For packed ones, `scale` has one a byte."""
    if format.scale == "e4m3":
        return scale.to(FP8).contiguous().view(dtype)
    if dtype != torch.float32:
        return (scale.log2().round() + 127).to(torch.uint8).contiguous().view(dtype)
    return scale.log2().round().exp2() if format.scale == "ue8m0" else scale


def exact_activations(
    format: WeightFormat,
    tokens: int,
    columns: int,
    generator: torch.Generator,
    static: torch.Tensor | None = None,
) -> torch.Tensor:
    """Make up float32 activations that quantize to exact integers, from a little to either side."""
    if format.is_nvfp4:
        return _exact_nvfp4(tokens, columns // _NVFP4_GROUP, generator)
    device, group = generator.device, format.group or columns
    column = torch.arange(columns, device=device)
    x = _integers(-14, 14, (tokens, columns), generator) * _column_exponents(columns, device).exp2()
    x = (x * _uniform(0.99, 1.01, x.shape, generator)).clamp(-FP8_MAX, FP8_MAX)
    if not format.group:
        x *= _uniform(0, columns, x.shape, generator) < _MOST_TERMS
    # This one sets a group's scale, and is past what a static scale can reach.
    x[:, column % group == column // 32 % 2] = FP8_MAX if static is None else 2 * FP8_MAX
    if static is not None:
        return x * static.reshape(())
    sharing = (1, 1) if format.activations == "tensor" else (tokens, ceil_div(columns, group))
    scale = _uniform(0.5 * UNIT, 1.5 * UNIT, sharing, generator)
    if format.activation_scale == "ue8m0":
        scale = scale.log2().round().exp2()
    return x * scale[:, column // group]


def _exact_nvfp4(tokens: int, groups: int, generator: torch.Generator) -> torch.Tensor:
    """Make up activations that four bits hold, so that each product is exact on either MMA."""
    device = generator.device
    codes = _integers(0, 15, (tokens, groups, _NVFP4_GROUP), generator).int()
    x = torch.tensor(code_values("e2m1"), dtype=torch.float32, device=device)[codes]
    scales = _integers(1, 14, (tokens, groups), generator) * _group_exponents(groups, device).exp2()
    # The first sets the row's scale, and these their groups'.
    scales[:, 0] = FP8_MAX
    group = torch.arange(groups, device=device)
    x[:, group, group % _NVFP4_GROUP] = FP4_MAX * (1 - group % 2 * 2).float()
    row_scales = UNIT * _integers(-1, 1, (tokens, 1), generator).exp2()
    return (x * (scales * row_scales)[..., None]).flatten(1)


def _group_exponents(groups: int, device: torch.device) -> torch.Tensor:
    return _pick(_EXPONENTS, torch.arange(groups, device=device))


def _column_exponents(columns: int, device: torch.device) -> torch.Tensor:
    """Return each column's power. It moves on every 32 columns, so each MMA lane sees most."""
    column = torch.arange(columns, device=device)
    return _pick(_BY_COLUMN, column + column // 32)


def _pick(choices: tuple[int, ...], turns: torch.Tensor) -> torch.Tensor:
    return torch.tensor(choices, dtype=torch.float32, device=turns.device)[turns % len(choices)]


def _integers(
    low: int, high: int, size: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    return torch.randint(
        low, high + 1, size, generator=generator, device=generator.device, dtype=torch.float32
    )


def _uniform(
    low: float, high: float, size: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    numbers = torch.empty(size, dtype=torch.float32, device=generator.device)
    return numbers.uniform_(low, high, generator=generator)


def normal_weights(
    format: WeightFormat,
    generator: torch.Generator,
    like: torch.Tensor,
    like_scale: torch.Tensor,
    like_global: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Make up normal e4m3 values or uniform narrow codes, with scales that keep unit variance."""
    device = generator.device
    values = torch.empty(like.shape, dtype=like.dtype, device=device)
    if format.bits == 8:
        size = _SPREAD
        for matrix in values:
            normal = torch.randn(matrix.shape, generator=generator, device=device)
            matrix.copy_(normal.mul_(_SPREAD).clamp_(-FP8_MAX, FP8_MAX))
    else:
        size = statistics.pstdev(code_values(format.element))
        values.random_(generator=generator)
    row_norm = size * math.sqrt(format.columns_in(like.shape[2]))
    scale = torch.rand(like_scale.shape, generator=generator, device=device) + 0.5
    if like_global is None:
        return values, scales_as(format, like_scale.dtype, scale / row_norm), None
    global_scale = torch.full_like(like_global, 1 / (_SPREAD * row_norm), device=device)
    return values, scales_as(format, like_scale.dtype, scale * _SPREAD), global_scale
