"""Quantization in plain torch, for the ops' references."""

import torch
import torch.nn.functional as F

from sm12x_plugin.runtime.dtypes import E2M1_VALUES, FP8, FP8_MAX, SMALLEST_AMAX, scale_values


def to_fp8(
    x: torch.Tensor,
    group: int,
    static: torch.Tensor | None = None,
    tensor_wide: bool = False,
    ue8m0: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The e4m3 values of x, and a scale for each `group` columns of its rows."""
    width = x.shape[-1]
    groups = F.pad(x.float(), (0, -width % group)).unflatten(-1, (-1, group))
    if static is not None:
        scale = static.reshape(())
    else:
        amax = groups.abs().max() if tensor_wide else groups.abs().amax(-1, keepdim=True)
        # CUDA divides by a Python number through its reciprocal, which rounds differently.
        scale = amax.clamp(min=SMALLEST_AMAX) / amax.new_full((), FP8_MAX)
    if ue8m0:
        mantissa, _ = scale.frexp()
        scale = torch.where(mantissa == 0.5, scale, scale / mantissa)  # Up to a power of two.
    values = (groups / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return values.flatten(-2)[..., :width], scale.expand(*groups.shape[:-1], 1)[..., 0]


def through_fp8(
    x: torch.Tensor,
    group: int,
    static: torch.Tensor | None = None,
    tensor_wide: bool = False,
    ue8m0: bool = False,
) -> torch.Tensor:
    """The float32 values that x stands for once it is quantized."""
    return dequantize(*to_fp8(x, group, static, tensor_wide, ue8m0), (1, group))


def dequantize(
    values: torch.Tensor, scale: torch.Tensor, block: tuple[int, int] | None
) -> torch.Tensor:
    """Blocks tile the last two axes. Without them, there is one scale a row or one in all.

    Values of uint8 are MXFP4: two codes a byte, the low nibble first.
    """
    scale = scale_values(scale)
    if values.dtype == torch.uint8:
        codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
        values = scale.new_tensor(E2M1_VALUES)[codes.int()]
    if block is None:
        return values.float().mul_(scale.reshape(-1, 1))
    rows, columns = values.shape[-2:]
    scale = scale.repeat_interleave(block[0], -2)[..., :rows, :].repeat_interleave(block[1], -1)
    return values.float().mul_(scale[..., :columns])
