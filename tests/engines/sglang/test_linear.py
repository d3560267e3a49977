"""SGLang's block-FP8 linear method and DeepSeek-V4's wo_a, down to our kernels."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.engines.sglang.server_args import ServerArgsView
from sm12x_plugin.engines.sglang.standalone import resolve
from sm12x_plugin.ops.linear import op as linear_op
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.reference import dequantize
from sm12x_plugin.policy.options import Options
from sm12x_plugin.runtime.dtypes import FP8
from tests.formats import write_format
from tests.layers import assert_rows_match
from tests.support.linears import exact_call
from tests.support.tunings import OPS

OURS = "sm12x_block_fp8_linear"
CUTLASS = "cutlass_w8a8_block_fp8_linear_with_fallback"


@pytest.fixture
def fp8_utils(scheduler, monkeypatch):
    from sglang.srt.layers.quantization import fp8_utils

    return fp8_utils


@pytest.fixture(autouse=True)
def cutlass_calls(fp8_utils, monkeypatch):
    """It needs a card."""
    calls = []

    @functools.wraps(getattr(fp8_utils, CUTLASS))
    def cutlass(x, weight, block, weight_scale, x_scale=None, bias=None):
        calls.append(len(x))
        x = x.float() if x_scale is None else dequantize(x, x_scale, (1, block[1]))
        out = x @ dequantize(weight, weight_scale, tuple(block)).T
        return (out if bias is None else out + bias).bfloat16()

    monkeypatch.setattr(fp8_utils, CUTLASS, cutlass)
    return calls


def load(call):
    """A function that applies the layer, as SGLang's linear classes do."""
    from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod

    method = Fp8LinearMethod(Fp8Config(True, weight_block_size=list(call.format.block)))
    layer, (n, k, *_) = torch.nn.Module(), call.spec
    layer.deepgemm_mxfp8_input = False  # SGLang's own linear classes have this.
    method.create_weights(layer, k, [n], k, n, torch.bfloat16, True, weight_loader=None)
    layer.weight.data.copy_(call.weight[0])
    layer.weight_scale_inv.data.copy_(call.weight_scale[0])
    method.process_weights_after_loading(layer)
    return lambda x: method.apply(layer, x, None if call.bias is None else call.bias[0])


def dispatched(fp8_utils, block=(128, 128), **more):
    function = fp8_utils.dispatch_w8a8_block_fp8_linear(list(block), **more)
    return getattr(function, "func", function).__name__


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["16-bit input", "quantized input"])
@pytest.mark.parametrize("block", [(128, 128), (32, 32)], ids=str)
def test_a_layer_gives_the_right_numbers(enabled, fp8_utils, log, dtype, block):
    call = exact_call(LinearSpec(128, 256, FP8_BLOCKS[block]), 3, dtype, bias=torch.empty(()))
    x = (call.x[:, 0], call.x_scale[:, 0]) if dtype == FP8 else call.x[:, 0]
    assert_rows_match(load(call)(x), reference_linear(call, torch.bfloat16)[:, 0])
    assert ["self-check passed" in line for line in log()] == [True]


@pytest.mark.parametrize(("n", "handed_over"), [(128, [129]), (64, [])])
def test_large_batches_go_to_cutlass_if_it_takes_the_shape(enabled, cutlass_calls, n, handed_over):
    call = exact_call(LinearSpec(n, 128), 129)
    layer = load(call)
    assert_rows_match(layer(call.x[:128, 0]), reference_linear(call, torch.bfloat16)[:128, 0])
    cutlass_calls.clear()
    assert_rows_match(layer(call.x[:, 0]), reference_linear(call, torch.bfloat16)[:, 0])
    assert cutlass_calls == handed_over


def test_a_layer_traces_as_one_graph(enabled, fp8_utils, tracing):
    call = exact_call(LinearSpec(64, 128), 3)
    layer = torch.compile(load(call), fullgraph=True, backend="aot_eager")
    assert_rows_match(layer(call.x[:, 0]), reference_linear(call, torch.bfloat16)[:, 0])


@pytest.mark.parametrize(
    ("environment", "expected", "reason"),
    [
        ({}, OURS, None),
        ({"FAKE_CARD": "8.9"}, OURS, None),
        ({"FAKE_CARD": "9.0"}, CUTLASS, "capability 9.0"),
        ({"SM12X_OPS": "moe"}, CUTLASS, "leaves out linear"),
        ({"SGLANG_OPT_MOE_QUANT_ONCE": "1"}, CUTLASS, "QUANT_ONCE"),
        ({"SM12X_PLUGIN": "0"}, CUTLASS, None),
    ],
)
def test_selection(enabled, fp8_utils, monkeypatch, log, environment, expected, reason):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert dispatched(fp8_utils) == expected
    assert [reason in line for line in log()] == ([True] if reason else [])


@pytest.mark.newest
def test_deterministic_inference_keeps_wo_a_off_our_kernel(scheduler, tmp_path):
    with mock.patch.dict(os.environ):  # SGLang sets its variables as it resolves.
        server_args = resolve(write_format(tmp_path, "block"))
    launch = ServerArgsView(server_args, Options(False, OPS))
    assert launch.plugin_serves_wo_a()
    launch.resolved = SimpleNamespace(enable_deterministic_inference=True)
    assert not launch.plugin_serves_wo_a()


def test_an_explicit_backend_wins(enabled, fp8_utils):
    from sglang.srt.runtime_context import get_context

    get_context().override("a test", fp8_gemm_runner_backend="cutlass")
    try:
        assert dispatched(fp8_utils) == CUTLASS
    finally:
        get_context().override("a test", fp8_gemm_runner_backend="auto")


def test_power_of_two_activation_scales_are_declined(enabled, fp8_utils, log):
    assert dispatched(fp8_utils, (64, 64), act_scale_ue8m0=True) == "triton_w8a8_block_fp8_linear"
    assert "powers of two" in log()[0]


@pytest.fixture
def wo_a(fp8_utils):
    from sglang.srt.models import deepseek_v4

    call = exact_call(LinearSpec(128, 256, groups=2), 3, FP8)
    operands = call.x, call.x_scale, call.weight, call.weight_scale
    einsum = functools.partial(deepseek_v4._fp8_wo_a_einsum, *operands)
    return einsum, reference_linear(call, torch.bfloat16)


@pytest.mark.newest
def test_wo_a_stays_fp8_without_deep_gemm(enabled, wo_a, log, tracing):
    einsum, expected = wo_a
    assert_rows_match(einsum(recipe=(1, 128, 128)), expected)
    assert ["2 groups" in line for line in log()] == [True]
    out = torch.empty_like(expected)
    traced = torch.compile(einsum, fullgraph=True, backend="aot_eager")
    assert traced(recipe=(1, 128, 128), out=out) is out
    assert_rows_match(out, expected)


@pytest.mark.newest
def test_wo_a_with_deep_gemms_own_scales_is_left_to_it(enabled, wo_a):
    with pytest.raises(AttributeError, match="fp8_einsum"):
        wo_a[0](recipe=(1, 1, 128))


@pytest.mark.newest
def test_wo_a_is_still_right_after_a_failed_self_check(enabled, wo_a, monkeypatch, log):
    monkeypatch.setattr(linear_op, "execute", lambda call, out, plan: out.zero_())
    assert_rows_match(wo_a[0](recipe=(1, 128, 128)), wo_a[1])
    assert "own kernel takes its batches" in log()[0]
