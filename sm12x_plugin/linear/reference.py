"""The op in plain torch: the definition that the kernels are checked against."""

import torch

from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.verify.reference import dequantize, through_fp8

# Weight rows widened at a time, so that the self-check needs little memory.
_SLAB = 1024


def reference_linear(call: LinearArgs, dtype: torch.dtype) -> torch.Tensor:
    """[T, G, N]"""
    x, weight, weight_scale, format, x_scale, bias, row_scale = call
    rows, columns = call.spec.block
    if call.is_swizzled:
        weight_scale = weight_scale.flatten(1, 3)[:, : call.spec.n]
    a = through_fp8(x, format) if x_scale is None else dequantize(x, x_scale, (1, columns))
    slabs = zip(weight.split(_SLAB, 1), weight_scale.split(_SLAB // rows, 1), strict=True)
    products = [torch.einsum("tgk,gnk->tgn", a, dequantize(*slab, format.block)) for slab in slabs]
    total = torch.cat(products, dim=2)
    result = (total if bias is None else total + bias).to(dtype)
    return result if row_scale is None else (result * row_scale[..., None]).to(dtype)
