"""Made-up weights with values like a model's."""

import math
import statistics

import torch

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.runtime.dtypes import FP8_MAX
from sm12x_plugin.verify.exact import scales_as
from sm12x_plugin.verify.reference import code_values

_SPREAD = FP8_MAX / 4


def normal_weights(
    format: WeightFormat,
    generator: torch.Generator,
    like: torch.Tensor,
    like_scale: torch.Tensor,
    like_global: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Normal e4m3 values or uniform narrow codes, with uneven scales that keep unit variance."""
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
