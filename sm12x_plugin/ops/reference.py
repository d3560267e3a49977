"""Quantization in plain torch, for the ops' references."""

import math

import torch
import torch.nn.functional as F

from sm12x_plugin.core.formats import NVFP4, Block, WeightFormat
from sm12x_plugin.runtime.dtypes import (
    FP4_MAX,
    FP8,
    FP8_MAX,
    SMALLEST_AMAX,
    scale_values,
    unswizzled,
)


def to_fp8(
    x: torch.Tensor,
    format: WeightFormat,
    static: torch.Tensor | None = None,
    smallest_amax: float = SMALLEST_AMAX,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the e4m3 values of x and their scales, for a product with weights in this format."""
    width = x.shape[-1]
    group, tensor_wide = format.group or width, format.activations == "tensor"
    groups = F.pad(x.float(), (0, -width % group)).unflatten(-1, (-1, group))
    if static is not None:
        scale = static.reshape(())
    else:
        amax = groups.abs().amax(-1, keepdim=True)
        if tensor_wide:  # A row that is not finite becomes NaN, and has no part in the scale.
            groups = groups.where(amax.isfinite(), torch.nan)
            amax = amax.nan_to_num(0, 0).max()
        # CUDA divides by a Python number through its reciprocal, which rounds differently.
        scale = amax.clamp(min=smallest_amax) / amax.new_full((), FP8_MAX)
    if format.activation_scale == "ue8m0":
        scale = _up_to_a_power_of_2(scale)
    values = (groups / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return values.flatten(-2)[..., :width], scale.expand(*groups.shape[:-1], 1)[..., 0]


def _up_to_a_power_of_2(scale: torch.Tensor) -> torch.Tensor:
    mantissa, _ = scale.frexp()
    return torch.where(mantissa == 0.5, scale, scale / mantissa)


def through_nvfp4(x: torch.Tensor) -> torch.Tensor:
    groups = x.float().unflatten(-1, (-1, NVFP4.group))
    amax = groups.abs().amax((-2, -1), keepdim=True).clamp(min=SMALLEST_AMAX)
    row_scale = _up_to_a_power_of_2(amax / amax.new_full((), FP4_MAX * FP8_MAX))
    groups = groups / row_scale
    scale = (groups.abs().amax(-1, keepdim=True) / amax.new_full((), FP4_MAX)).to(FP8).float()
    values = (groups / scale.clamp(min=2**-9)).clamp(-FP4_MAX, FP4_MAX)
    step = 0.5 + 0.5 * (values.abs() > 2) + (values.abs() > 4)
    return ((values / step).round() * step * scale * row_scale).flatten(-2)


def as_multiplied(
    x: torch.Tensor, format: WeightFormat, static: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the float32 values that x stands for in a product with weights in this format."""
    if format.keeps_activations:
        return x.float()
    if format.is_nvfp4:
        return through_nvfp4(x)
    return dequantize(*to_fp8(x, format, static), (1, format.group or x.shape[-1]))


def code_values(element: str) -> list[float]:
    """Return what each code of a narrow type such as e2m3 stands for. None is infinite or NaN."""
    exponents, mantissas = 2 ** int(element[1]), 2 ** int(element[3])
    sizes = [
        (bool(exponent) + mantissa / mantissas) * 2.0 ** (max(exponent, 1) - exponents // 2 + 1)
        for exponent in range(exponents)
        for mantissa in range(mantissas)
    ]
    return [sign * size for sign in (1, -1) for size in sizes]


def recut(numbers: torch.Tensor, bits: int, new_bits: int) -> torch.Tensor:
    """Cut each row's bits, little-endian, into uint8 numbers of another width."""
    whole = math.lcm(bits, new_bits)
    shifts, new_shifts = (
        torch.arange(0, whole, step, dtype=torch.int32, device=numbers.device)
        for step in (bits, new_bits)
    )
    runs = (numbers.int().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.int32)
    return (runs[..., None] >> new_shifts).bitwise_and_(2**new_bits - 1).flatten(-2).byte()


def dequantize_weights(
    format: WeightFormat, values: torch.Tensor, scale: torch.Tensor
) -> torch.Tensor:
    """Return float32 weights, without any global scale, which the kernels apply to the sums."""
    if scale.dim() > values.dim():
        scale = unswizzled(scale, values.shape[-2])
    if format.bits < 8:
        table = torch.tensor(code_values(format.element), dtype=torch.float32, device=values.device)
        values = table[recut(values, 8, format.bits).int()]
    return dequantize(values, scale_values(scale, format.scale), format.block)


def dequantize(values: torch.Tensor, scale: torch.Tensor, block: Block | None) -> torch.Tensor:
    """Apply scales that tile the last two axes. Without a block, there is one a row or in all."""
    scale = scale_values(scale)
    if block is None:
        return values.float().mul_(scale.reshape(-1, 1))
    rows, columns = values.shape[-2:]
    scale = scale.repeat_interleave(block[0], -2)[..., :rows, :].repeat_interleave(block[1], -1)
    return values.float().mul_(scale[..., :columns])
