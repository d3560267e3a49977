"""The op in plain torch: the definition that the kernels are checked against."""

import torch

from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.reference import as_multiplied, dequantize, dequantize_weights
from sm12x_plugin.runtime.dtypes import unswizzled

# Weight rows widened at a time, so that the self-check needs little memory.
_SLAB = 1024


def reference_linear(
    call: LinearArgs, dtype: torch.dtype, block_scaled_mma: bool = False
) -> torch.Tensor:
    """Compute a grouped call's [T, G, N] result in plain torch."""
    x, weight, weight_scale, format, x_scale, bias, row_scale, global_scale = call
    rows, columns = call.spec.block
    if call.is_swizzled:
        weight_scale = unswizzled(weight_scale, call.spec.n)
    if x_scale is None:
        a = as_multiplied(x, format if block_scaled_mma else format.in_bf16)
    else:
        a = dequantize(x, x_scale, (1, columns))
    slabs = zip(weight.split(_SLAB, 1), weight_scale.split(_SLAB // rows, 1), strict=True)
    products = [torch.einsum("tgk,gnk->tgn", a, dequantize_weights(format, *s)) for s in slabs]
    total = torch.cat(products, dim=2) * (1 if global_scale is None else global_scale)
    result = (total if bias is None else total + bias).to(dtype)
    return result if row_scale is None else (result * row_scale[..., None]).to(dtype)
