"""Linear calls for tests, and ways to run them."""

import torch

import sm12x_plugin
from sm12x_plugin.core.formats import MXFP8
from sm12x_plugin.ops.linear import synthetic
from sm12x_plugin.ops.linear.op import execute
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.reference import dequantize, to_fp8
from sm12x_plugin.runtime.device import describe, device_of
from tests.layers import DEVICE, seeded
from tests.support.plans import reachable_plans


def exact_call(shape, tokens, dtype=torch.bfloat16, seed=0, **pattern):
    """A grouped call on which the kernels must match the reference on any tensor core."""
    generator = seeded(seed)
    layer = synthetic.exact_layer(synthetic.meta_layer(shape, dtype)._replace(**pattern), generator)
    return layer.on(synthetic.exact_batch(layer, tokens, generator))


def normal_call(shape, tokens, dtype=torch.bfloat16, seed=0):
    return synthetic.normal_call(shape, tokens, seeded(seed), dtype)


def arguments(call):
    """The public call's keywords, in the plain form for one group."""
    named = call._asdict()
    format = named.pop("format")
    named |= {"weight_format": format.name} if format.bits < 8 else {"block_shape": format.block}
    del named["x_scale" if format.bits < 8 else "global_scale"]
    if call.spec.groups == 1:
        for name, tensor in named.items():
            if isinstance(tensor, torch.Tensor):
                named[name] = tensor.squeeze(1 if name in ("x", "x_scale", "row_scale") else 0)
    return named


def linear(call, **changes):
    """Through the public call, and back in the grouped form."""
    op = sm12x_plugin.mx_linear if call.format.bits < 8 else sm12x_plugin.fp8_linear
    out = op(**arguments(call) | changes)
    return out.unsqueeze(-2) if call.spec.groups == 1 else out


def every_plan(shape):
    """Those that real cards get, which split K in ways that the interpreter's one SM would not."""
    here = device_of(DEVICE)
    cards = [describe(here.capability, sm_count, "3.8") for sm_count in (4, 188)]
    plans = (plan for card in cards for plan in reachable_plans(shape, card))
    return list(dict.fromkeys(p._replace(block_scaled_mma=here.block_scaled_mma) for p in plans))


def run_poisoned(call, plan, dtype=torch.bfloat16):
    return execute(call, call.new_output(dtype).fill_(torch.nan), plan)


def as_deep_gemm_packs(scale):
    """UE8M0 scales of 128 x 128 blocks as a word for each row and four blocks, rows first."""
    padded = torch.nn.functional.pad(scale.view(torch.uint8), (0, -scale.shape[1] % 4))
    return padded.view(torch.int32).repeat_interleave(128, dim=0).T.contiguous().T


def multiply_as_deep_gemm(x, weight, packed):
    """`packed` is as DeepGEMM has it, and read here as DeepGEMM reads it."""
    scales = packed.clone(memory_format=torch.contiguous_format).view(torch.float8_e8m0fnu)
    scales = scales.float().repeat_interleave(128, dim=1)
    return x.float() @ (weight.float() * scales[:, : weight.shape[1]]).T


def swizzled(scale):
    """MX scales as NVIDIA's cuBLAS manual lays them out. Rows past the last are NaN."""
    pad, (n, columns) = torch.nn.functional.pad, scale.shape
    padded = pad(pad(scale, (0, -columns % 4)), (0, 0, 0, -n % 128), value=255)
    row, column = torch.meshgrid(*(torch.arange(size) for size in padded.shape), indexing="ij")
    tile = row // 128 * padded.shape[1] // 4 + column // 4
    places = 512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    return padded.flatten()[places.flatten().argsort()]


def quantize_as_flashinfer(x, *_, **__):
    """In place of its kernel, as is `multiply_as_flashinfer`."""
    values, scale = to_fp8(x, MXFP8)
    return values, swizzled(scale.to(torch.float8_e8m0fnu).view(torch.uint8))


def multiply_as_flashinfer(a, b, a_scale, b_scale, out_dtype, **_):
    def widened(values, scale):
        rows = scale.view(-1, -(-values.shape[1] // 128), 32, 4, 4).transpose(1, 3).flatten(0, 2)
        return dequantize(values, rows.flatten(1), MXFP8.block)

    return (widened(a, a_scale) @ widened(b.T, b_scale).T).to(out_dtype)


def merged_nvfp4_case(format, tokens):
    """A call with a bias, and its result once `into_two_parts` has changed its global scale."""
    call = normal_call(LinearSpec(128, 128, format), tokens)
    product = reference_linear(call, torch.float32)[:, 0]
    product[:, 96:] /= 4
    return call._replace(bias=call.x[0]), (product + call.x[0]).bfloat16()


def into_two_parts(layer):
    """As if the layer had been merged from two, and the second had a quarter of the scale."""
    is_modelopts = hasattr(layer, "weight_scale_2")
    scale = layer.weight_scale_2 if is_modelopts else layer.weight_global_scale
    scale.data = scale.data * scale.new_tensor([1, 0.25 if is_modelopts else 4])
    layer.logical_widths = [96, 32]
