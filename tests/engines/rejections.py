"""Whether a layer's kernel takes the parameters that an engine has made for it."""

import torch

from sm12x_plugin.core.formats import BLOCK_SIZES, DENSE_FORMATS, MXFP8, NVFP4
from sm12x_plugin.engines import nvfp4
from sm12x_plugin.ops.linear import validate as linear
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.moe import validate as moe
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.runtime.arguments import UnsupportedError

# By a part of a vLLM class's name: what N and K must be multiples of on sm_12x, from its source.
_DENSE_SIDES = {
    "CutlassFp8Block": (128, 128),
    "DeepGemmFp8Block": (64, 128),
    "FlashInferCutlassMxfp8": (1, 32),
    "FlashInferCutlassNvFp4": (1, 16),
    **dict.fromkeys(("FlashInferFp8", "FlashInferFP8", "CutlassFp8", "CutlassFP8"), (16, 16)),
}
# By SGLang's MoE runner: the same for the hidden size and a rank's width.
_EXPERT_SIDES = {"flashinfer_mxfp4": 128, "flashinfer_cutlass": 64}


def of_models(models, describe):
    """Return the reasons for which any layer's first batch would fail."""
    modules = (module for model in models for module in model.modules())
    found = ((module, *kernel) for module in modules if (kernel := describe(module)))
    checks = {"moe": _of_experts, "dense": _of_dense}
    return {checks[kind](module, kernel) for module, kind, kernel in found if kind in checks} - {
        None
    }


def _of_experts(module, kernel):
    if kernel == "sm12x":
        return experts_rejection(module)
    # GPT-OSS's method pads its experts.
    if kernel in _EXPERT_SIDES and not hasattr(module.quant_method, "_padded_intermediate"):
        config = module.moe_runner_config
        sizes = config.hidden_size, config.intermediate_size_per_partition
        return _misfit(kernel, sizes, [_EXPERT_SIDES[kernel]] * 2)
    return None


def _of_dense(module, kernel):
    method = getattr(module, "scheme", None) or module.quant_method
    if hasattr(method, "w8a8_block_fp8_linear"):  # SGLang's own kernels pad, or mask.
        is_block = kernel == "sm12x" and not getattr(method, "use_mxfp8", False)
        return dense_rejection(module, tuple(method.weight_block_size)) if is_block else None
    # In vLLM, ours validate a layer as it loads, and leave large batches to the engine's.
    own = next(
        (part for part in vars(method).values() if type(part).__name__.endswith("Kernel")), 0
    )
    name = type(getattr(own, "cutlass", None) or getattr(own, "stock", None) or own).__name__
    columns = getattr(module, "input_size_per_partition", module.input_size)
    sides = next((sides for part, sides in _DENSE_SIDES.items() if part in name), None)
    return sides and _misfit(name, (sum(module.output_partition_sizes), columns), sides)


def _misfit(kernel, sizes, sides):
    is_aligned = all(size % side == 0 for size, side in zip(sizes, sides, strict=True))
    return None if is_aligned else f"{kernel} needs multiples of {sides}, not {sizes}"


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
