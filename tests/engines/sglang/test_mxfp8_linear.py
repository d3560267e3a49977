"""SGLang's MXFP8 linear layers and DeepSeek-V4.1's blocks, down to our kernels."""

import pytest
import torch

from sm12x_plugin.core.formats import MXFP8, MXFP8_BLOCKS
from sm12x_plugin.engines.sglang.standalone import load_linear
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from tests.layers import assert_rows_match
from tests.support import linears

pytestmark = pytest.mark.usefixtures("enabled", "scheduler")


def load(call, **options):
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    config = Fp8Config(True, weight_block_size=list(call.format.block), **options)
    return load_linear(config, call)


def test_v41s_blocks_are_served_from_the_scales_as_loaded(log):
    call = linears.exact_call(LinearSpec(64, 288, MXFP8_BLOCKS), 3)
    layer, expected = load(call, scale_fmt="ue8m0"), reference_linear(call, torch.bfloat16)[:, 0]
    assert_rows_match(layer(call.x[:, 0])[0], expected)
    assert ["MXFP8 linear (N=64, K=288) runs on" in line for line in log()] == [True]
    layer.weight_scale_inv.data *= 4
    assert_rows_match(layer(call.x[:, 0])[0], 4 * expected)


def test_scales_that_are_not_powers_of_two_stay_with_sglang(log):
    call = linears.exact_call(LinearSpec(64, 128, MXFP8_BLOCKS), 1)
    layer = load(call, scale_fmt="ue8m0")
    layer.weight_scale_inv.data *= 1.1
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.quant_method.w8a8_block_fp8_linear.func.__name__.startswith("triton")
    assert "not the powers of two" in log()[-1]


def test_flashinfer_keeps_its_layout_and_the_large_batches(monkeypatch):
    import flashinfer
    from sglang.srt.layers.quantization import fp8_utils

    calls = []

    def multiply(a, *args, **kwargs):
        calls.append(len(a))
        return linears.multiply_as_flashinfer(a, *args, **kwargs)

    # All three need a card.
    monkeypatch.setattr(
        flashinfer,
        "block_scale_interleave",
        lambda s: linears.swizzled(s[-1] if s.dim() == 3 else s),
    )
    monkeypatch.setattr(
        fp8_utils, "flashinfer_mxfp8_quantize", linears.quantize_as_flashinfer, raising=False
    )
    monkeypatch.setattr(fp8_utils, "flashinfer_mm_mxfp8", multiply, raising=False)
    call = linears.exact_call(LinearSpec(160, 160, MXFP8), 129)
    layer, x = load(call, use_mxfp8=True), call.x[:, 0]
    expected = reference_linear(call, torch.bfloat16)[:, 0]
    assert_rows_match(layer(x[:3])[0], expected[:3])
    calls.clear()
    quantized = linears.quantize_as_flashinfer(x[:5])
    assert_rows_match(layer.quant_method.apply(layer, quantized), expected[:5])
    assert_rows_match(layer(x)[0], expected)
    assert calls == [129]
