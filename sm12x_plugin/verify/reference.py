"""Quantization in plain torch, for the ops' references."""

import torch
import torch.nn.functional as F

from sm12x_plugin.core.formats import Block, WeightFormat
from sm12x_plugin.runtime.dtypes import E2M1_VALUES, FP8, FP8_MAX, SMALLEST_AMAX, scale_values


def to_fp8(
    x: torch.Tensor, format: WeightFormat, static: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The e4m3 values of x and their scales, for a product with weights in this format."""
    width = x.shape[-1]
    group, tensor_wide = format.group or width, format.activations == "tensor"
    groups = F.pad(x.float(), (0, -width % group)).unflatten(-1, (-1, group))
    if static is not None:
        scale = static.reshape(())
    else:
        amax = groups.abs().max() if tensor_wide else groups.abs().amax(-1, keepdim=True)
        # CUDA divides by a Python number through its reciprocal, which rounds differently.
        scale = amax.clamp(min=SMALLEST_AMAX) / amax.new_full((), FP8_MAX)
    if format.activation_scale == "ue8m0":
        mantissa, _ = scale.frexp()
        scale = torch.where(mantissa == 0.5, scale, scale / mantissa)  # Up to a power of two.
    values = (groups / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return values.flatten(-2)[..., :width], scale.expand(*groups.shape[:-1], 1)[..., 0]


def through_fp8(
    x: torch.Tensor, format: WeightFormat, static: torch.Tensor | None = None
) -> torch.Tensor:
    """The float32 values that x stands for once it is quantized."""
    return dequantize(*to_fp8(x, format, static), (1, format.group or x.shape[-1]))


def dequantize(
    values: torch.Tensor, scale: torch.Tensor, block: Block | None, element: str = "e4m3"
) -> torch.Tensor:
    """Blocks tile the last two axes. Without them, there is one scale a row or one in all."""
    scale = scale_values(scale)
    if element == "e2m1":
        codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
        values = scale.new_tensor(E2M1_VALUES)[codes.int()]
    if block is None:
        return values.float().mul_(scale.reshape(-1, 1))
    rows, columns = values.shape[-2:]
    scale = scale.repeat_interleave(block[0], -2)[..., :rows, :].repeat_interleave(block[1], -1)
    return values.float().mul_(scale[..., :columns])
