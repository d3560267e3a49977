"""The quantize kernel bit for bit, which also covers the interpreter's patched conversions."""

import pytest
import torch

from sm12x_plugin.core.formats import FP8_BLOCKS, FP8_CHANNEL, MXFP4, MXFP8, NVFP4
from sm12x_plugin.kernels.quantize import quantize
from sm12x_plugin.kernels.quantize_nvfp4 import quantize_nvfp4
from sm12x_plugin.ops.reference import as_multiplied, dequantize_weights, to_fp8
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.dtypes import FP8, scale_values
from sm12x_plugin.runtime.launch import chain
from tests.layers import DEVICE, seeded


def run(x, group, **options):
    format = FP8_BLOCKS[128, group] if group else FP8_CHANNEL
    values = torch.empty_like(x, dtype=FP8)
    scales = torch.empty(len(x), x.shape[1] // (group or x.shape[1]), device=DEVICE)
    chain([quantize(x, values, scales, format, **options)], device_of(DEVICE))[0].run()
    return values.float(), scales


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 0.0123, 3.0])
def test_every_finite_input_under_a_static_scale(dtype, scale):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype).view(-1, 1024)
    x = x.nan_to_num(0, 0, 0)
    static = torch.tensor([scale], device=DEVICE)
    expected = (x.float() / static).clamp(-448, 448).to(FP8)
    assert torch.equal(run(x, None, static=static)[0], expected.float())


@pytest.mark.parametrize("group", [32, 64, 128, None])
def test_dynamic_scales(group):
    x = torch.randn(200, 384, generator=seeded(), device=DEVICE).bfloat16()
    groups = x.float().unflatten(1, (-1, group or 384))
    scale = groups.abs().amax(2, keepdim=True) / torch.tensor(448.0, device=DEVICE)
    values, scales = run(x, group)
    assert torch.equal(scales, scale[..., 0])
    assert torch.equal(values, (groups / scale).to(FP8).float().flatten(1))


@pytest.mark.parametrize("for_mxfp4", [False, True])
def test_ue8m0_scales_are_the_least_power_of_two_that_fits(for_mxfp4):
    x = torch.randn(4, 64, generator=seeded(), device=DEVICE).bfloat16()
    x[:, 0] = torch.tensor([448, 450, 2.0**100, 7])
    values, scales = torch.empty_like(x, dtype=FP8), x.new_empty(4, 2, dtype=torch.uint8)
    launch = quantize(x, values, scales, MXFP4 if for_mxfp4 else MXFP8)
    chain([launch], device_of(DEVICE))[0].run()
    assert scales[:, 0].tolist() == [127, 128, 219, 121]
    expected, expected_scales = to_fp8(x, MXFP8)
    assert torch.equal(scale_values(scales), expected_scales)
    order = [*range(0, 32, 2), *range(1, 32, 2)] if for_mxfp4 else list(range(32))
    assert torch.equal(values.float().view(8, 32), expected.float().view(8, 32)[:, order])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [80, 4112])
def test_nvfp4_is_rounded_as_the_reference_rounds_it(dtype, width):
    x = torch.randn(6, width, generator=seeded(), device=DEVICE)
    x[1, 3], x[2], x[3] = 3000, x[2] * 1e-4, 0
    # Each lies halfway between two values, under a scale of one.
    ties = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    x[4, :16], x[4, 16] = torch.tensor([*ties, *(-tie for tie in ties)]), 6 * 448
    x = x.to(dtype)
    values, scales = (x.new_empty(6, width // n, dtype=torch.uint8) for n in (2, 16))
    row_scales = x.new_empty(6, 1, dtype=torch.float32)
    (launch,) = chain([quantize_nvfp4(x, values, scales, row_scales)], device_of(DEVICE))
    launch.run()
    actual = dequantize_weights(NVFP4, values, scales) * row_scales
    assert torch.equal(actual, as_multiplied(x, NVFP4))
    assert actual[4, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]
