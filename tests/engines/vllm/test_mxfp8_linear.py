"""vLLM's MXFP8 linear layers and DeepSeek-V4's wo_a, down to our kernels in the interpreter."""

import inspect

import pytest
import torch
from vllm.model_executor.kernels.linear.mxfp8 import flashinfer, marlin
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp8
from vllm.models.deepseek_v4.nvidia.ops import o_proj
from vllm.utils import deep_gemm

from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import MXFP8, fp8_blocks
from sm12x_plugin.engines.vllm import compat, server
from sm12x_plugin.engines.vllm.ops import attention_tensors, wo_a
from sm12x_plugin.engines.vllm.standalone import linear_kernel_of
from sm12x_plugin.ops.linear import op as linear_op
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.reference import dequantize
from sm12x_plugin.runtime.dtypes import FP8
from tests.layers import assert_rows_match
from tests.measuring import fake_race
from tests.support import linears
from tests.support.tunings import path_here
from tests.support.vllm_layers import config_of_at_most
from tests.support.vllm_linears import load, project

SHAPE, BF16 = LinearSpec(160, 160, MXFP8), torch.bfloat16


pytestmark = pytest.mark.usefixtures("enabled", "cache")


@pytest.fixture
def flashinfer_calls(monkeypatch):
    calls = []

    def multiply(a, *args, **kwargs):
        calls.append(len(a))
        return linears.multiply_as_flashinfer(a, *args, **kwargs)

    monkeypatch.setattr(flashinfer, "mxfp8_e4m3_quantize", linears.quantize_as_flashinfer)
    monkeypatch.setattr(flashinfer.vllm_flashinfer, "mm_mxfp8", multiply, raising=False)
    return calls


@pytest.fixture
def on_marlin(monkeypatch):
    """Its repacking and its kernel need a card."""

    def repack(layer):
        layer.weight.data = dequantize(layer.weight, layer.weight_scale, MXFP8.block).to(BF16)

    others = "FlashInferCutlassMxfp8LinearKernel,HummingMxfp8LinearKernel"
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", others)
    monkeypatch.setattr(marlin_utils_fp8, "prepare_mxfp8_layer_for_marlin", repack)
    monkeypatch.setattr(
        marlin.MarlinMxfp8LinearKernel,
        "apply_weights",
        lambda _, layer, x, bias=None: x @ layer.weight.T,
    )


def case(tokens=3, shape=SHAPE, **pattern):
    call = linears.exact_call(shape, tokens, **pattern)
    return call, reference_linear(call, BF16)[:, 0]


@pytest.mark.parametrize("checkpoint", ["mxfp8", "compressed-mxfp8"])
def test_flashinfer_keeps_its_layout_and_the_large_batches(checkpoint, flashinfer_calls, tracing):
    call, expected = case(129, bias=torch.empty((), dtype=BF16))
    layer = load(call, checkpoint)
    assert type(linear_kernel_of(layer)) is flashinfer.FlashInferCutlassMxfp8LinearKernel
    flashinfer_calls.clear()
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_rows_match(traced(call.x[:5, 0]), expected[:5])
    assert_rows_match(traced(call.x[:, 0]), expected)
    assert flashinfer_calls == [129]


@pytest.mark.parametrize(("tokens", "theirs"), [(5, []), (32, []), (33, [33])])
def test_an_input_that_the_model_has_quantized(tokens, theirs, flashinfer_calls):
    call, expected = case(tokens)
    layer, x = load(call, "mxfp8"), call.x[:, 0]
    flashinfer_calls.clear()
    quantized = *linears.quantize_as_flashinfer(x), BF16, x.shape, compat.kMxfp8Dynamic
    assert_rows_match(layer.quant_method.apply(layer, QuantizedActivation(*quantized)), expected)
    assert flashinfer_calls == theirs


def test_flashinfer_keeps_a_layer_that_we_would_read_otherwise(flashinfer_calls, monkeypatch, log):
    multiply = linears.multiply_as_flashinfer
    monkeypatch.setattr(linears, "multiply_as_flashinfer", lambda *a, **k: 2 * multiply(*a, **k))
    call, expected = case()
    assert_rows_match(load(call, "mxfp8")(call.x[:, 0]), 2 * expected)
    assert "the two kernels' results differ" in log()[-1] and flashinfer_calls[-1] == 3


def test_attention_still_reads_a_layer_whose_race_flashinfer_won(flashinfer_calls, monkeypatch):
    fake_race(monkeypatch).theirs = lambda _: 5.0
    limits = config_of_at_most(4)
    monkeypatch.setattr(server, "last_config", lambda: limits)
    call, _ = case()
    layer = load(call, "mxfp8")
    flashinfer_calls.clear()
    layer(call.x[:, 0])
    assert flashinfer_calls == [3] and not any(b.is_taken for b in server.SERVER.layers.values())
    assert torch.equal(attention_tensors._matrix_of(layer).values.float(), call.weight.float())


@pytest.mark.parametrize(("theirs", "dtype"), [(5.0, BF16), (20.0, FP8)])
def test_the_race_gives_the_whole_layer_to_marlin_or_to_us(theirs, dtype, on_marlin, monkeypatch):
    fake_race(monkeypatch).theirs = lambda _: theirs
    limits = config_of_at_most(4)
    monkeypatch.setattr(server, "last_config", lambda: limits)
    call, expected = case()
    layer = load(call, "mxfp8")
    assert layer.weight.dtype == dtype
    assert_rows_match(layer(call.x[:, 0]), expected)
    (timing,) = tuning.read(path_here()).timings
    assert (timing.layer, timing.tokens, timing.shared) == (SHAPE.key, [1, 2, 4], False)


def test_marlin_keeps_a_layer_that_fails_the_self_check(on_marlin, monkeypatch, log):
    monkeypatch.setattr(linear_op, "execute", lambda call, out, plan: out.zero_())
    assert load(case()[0], "mxfp8").weight.dtype == BF16
    assert "own kernel runs this layer: SELF-CHECK FAILED" in log()[-1]


@pytest.mark.parametrize(
    ("backend", "ops", "reason"),
    [("marlin", "linear", "marlin was asked for"), ("auto", "moe", "leaves out linear")],
)
def test_left_to_vllm_with_one_line(backend, ops, reason, on_marlin, monkeypatch, log):
    monkeypatch.setenv("SM12X_OPS", ops)
    assert load(case()[0], "mxfp8", backend).weight.dtype == BF16
    assert [reason in line for line in log()] == [True]


@pytest.fixture
def deep_gemm_calls(monkeypatch):
    """vLLM's quantization kernel does run, in the interpreter."""
    calls = []
    quantize = inspect.getmodule(
        o_proj.fused_inv_rope_fp8_quant
    )._fused_inv_rope_fp8_quant_kernel_impl
    monkeypatch.setattr(torch.ops.vllm, "fused_inv_rope_fp8_quant_kernel", quantize)
    monkeypatch.setattr(compat.current_platform, "is_arch_support_pdl", lambda: False)
    monkeypatch.setattr(deep_gemm, "_lazy_init", lambda: None)

    def einsum(_, a, b, out, **__):
        calls.append(len(out))
        (x, x_scale), (weight, scale) = a, b
        for group in range(len(weight)):
            columns = (
                x_scale[:, group].flatten().clone().view(torch.float8_e8m0fnu).view(len(x), -1)
            )
            rows = dequantize(x[:, group], columns, (1, 128))
            out[:, group] = linears.multiply_as_deep_gemm(rows, weight[group], scale[group])

    monkeypatch.setattr(deep_gemm, "_fp8_einsum_impl", einsum)
    monkeypatch.setattr(wo_a, "_differences", {})
    return calls


def load_v41s_wo_a(call):
    def as_wo_a(layer):
        layer.prefix, layer.is_bmm, layer.bmm_batch_size, layer.group = "attn.wo_a", True, 2, 32

    stacked = {name: getattr(call, name).flatten(0, 1)[None] for name in ("weight", "weight_scale")}
    return load(call._replace(**stacked), "mxfp8", before_processing=as_wo_a)


def test_v41s_wo_a_stays_in_fp8(flashinfer_calls, deep_gemm_calls):
    call = linears.exact_call(LinearSpec(64, 512, MXFP8, groups=2), 3)
    layer = load_v41s_wo_a(call)
    assert layer.weight.dtype == FP8
    assert_rows_match(project(layer, call.x), reference_linear(call, BF16).flatten(1))
    assert deep_gemm_calls == []


def test_it_is_widened_if_vllm_packs_its_inputs_scales_otherwise(
    flashinfer_calls, deep_gemm_calls, monkeypatch, log
):
    def reversing(*args, quantize, **options):
        x, scales = quantizer(*args, quantize=quantize, **options)
        return x, scales.flip(-1) if quantize else scales

    quantizer = o_proj.fused_inv_rope_fp8_quant
    monkeypatch.setattr(o_proj, "fused_inv_rope_fp8_quant", reversing)
    layer = load_v41s_wo_a(linears.exact_call(LinearSpec(64, 512, MXFP8, groups=2), 3))
    assert layer.weight.dtype == BF16 and "results differ" in log()[-1]


def test_v4s_wo_a_is_shared_with_deep_gemm(deep_gemm_calls):
    format = fp8_blocks((128, 128), ue8m0=True)._replace(activation_scale="ue8m0")
    ue8m0 = torch.empty(2, 1, 4, dtype=torch.uint8)
    call = linears.exact_call(LinearSpec(128, 512, format, groups=2), 129, weight_scale=ue8m0)
    layer = torch.nn.Module()
    layer.weight, layer.group = call.weight, 128
    layer.weight_scale = torch.stack([*map(linears.as_deep_gemm_packs, call.weight_scale)])
    assert_rows_match(project(layer, call.x[:5]), reference_linear(call, BF16)[:5].flatten(1))
    project(layer, call.x)
    assert deep_gemm_calls == [4, 129]  # The first is the comparison.
