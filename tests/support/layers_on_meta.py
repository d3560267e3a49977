"""Whether our ops take the parameters that an engine has made for a layer."""

import torch

from sm12x_plugin.core.formats import BLOCK_SIZES, DENSE_FORMATS, MXFP8, NVFP4
from sm12x_plugin.engines import nvfp4
from sm12x_plugin.linear import validate as linear
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.moe import validate as moe
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.runtime.arguments import UnsupportedError


def _parameter(module, *names):
    parameters = dict(module.named_parameters(recurse=False))
    return next(parameters[name].data for name in names if name in parameters)


def _rejection(validate, *args):
    try:
        validate(*args, None)
    except UnsupportedError as error:
        return str(error)
    return None


def dense_rejection(module, block):
    weight, scale = module.weight.data, _parameter(module, "weight_scale_inv", "weight_scale")
    x = weight.new_empty(1, weight.shape[1], dtype=torch.bfloat16)
    return _rejection(linear.validate, LinearArgs(x, weight, scale, DENSE_FORMATS[block]))


def experts_rejection(module):
    if hasattr(module, "w13_sm12x_scale"):
        return _moe_rejection(nvfp4.weights_of(module, NVFP4, False, False))
    weights = [_parameter(module, f"{w}_weight", f"{w}_weight_packed") for w in ("w13", "w2")]
    scales = [
        _parameter(module, f"{w}_weight_scale_inv", f"{w}_weight_scale") for w in ("w13", "w2")
    ]
    weights = [w.view(torch.uint8) if w.dtype == torch.int8 else w for w in weights]
    blocks = [_block_of(weight, scale) for weight, scale in zip(weights, scales, strict=True)]
    if scales[0].dim() == 2:  # The engine merges gate's and up's once they have loaded.
        scales[0] = scales[0][:, 0]
    format = moe.parse_format(weights[1], blocks[0], True, False)
    return _moe_rejection(MoeWeights(*weights, *scales, format, down_block=blocks[1]))


def _moe_rejection(layer):
    x = layer.w2.new_empty(1, layer.w2.shape[1], dtype=torch.bfloat16)
    return _rejection(moe.validate, layer, Batch(x, None, x.new_empty(1, 1, dtype=torch.int32)))


def _block_of(weight, scale):
    """The largest that gives the scales their shape."""
    if scale.dim() < 3 or scale.shape[1:] == (weight.shape[1], 1):
        return None
    if scale.shape[1] == weight.shape[1]:
        return MXFP8.block
    return tuple(
        max((side for side in BLOCK_SIZES if -(-size // side) == count), default=1)
        for size, count in zip(weight.shape[1:], scale.shape[1:], strict=True)
    )
