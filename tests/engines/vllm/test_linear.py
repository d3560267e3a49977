"""vLLM's own linear layers and weight loaders, down to our kernels in the interpreter."""

import inspect

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.ops import block_linear as adapter
from sm12x_plugin.engines.vllm.standalone import linear_kernel_of
from sm12x_plugin.ops.linear import op as linear_op
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.reference import dequantize
from tests.layers import assert_rows_match
from tests.measuring import fake_race
from tests.support.linears import as_deep_gemm_packs, exact_call, multiply_as_deep_gemm, normal_call
from tests.support.vllm_linears import load

SHAPE = LinearSpec(128, 256)
OURS = adapter.Sm12xLinearKernel


pytestmark = pytest.mark.usefixtures("enabled")


@pytest.fixture(autouse=True)
def cutlass_calls(monkeypatch):
    """It needs a card. The GPU tests check what it computes from our arguments."""
    calls = []

    def cutlass(a, b, scale_a, scale_b, dtype):
        calls.append(len(a))
        assert scale_a.stride() == (1, len(a)) or len(a) == 1
        x, weight = dequantize(a, scale_a, (1, 128)), dequantize(b, scale_b, (128, 128))
        return (x @ weight).to(dtype)

    monkeypatch.setattr(_custom_ops, "cutlass_scaled_mm", cutlass)
    return calls


def case(tokens=3, shape=SHAPE, **pattern):
    call = exact_call(shape, tokens, **pattern)
    return call, reference_linear(call, torch.bfloat16)[:, 0]


@pytest.mark.parametrize("checkpoint", ["block", "compressed-block", "blocks-of-64"])
def test_a_loaded_layer_is_served_byte_for_byte(checkpoint, log):
    shape = SHAPE._replace(format=FP8_BLOCKS[64, 64]) if checkpoint == "blocks-of-64" else SHAPE
    call, expected = case(shape=shape, bias=torch.empty((), dtype=torch.bfloat16))
    layer = load(call, checkpoint)
    assert_rows_match(layer(call.x[:, 0]), expected)
    assert ["runs on the plugin's kernels" in line for line in log()] == [True]
    assert torch.equal(layer.weight.view(torch.uint8), call.weight[0].view(torch.uint8))


@pytest.mark.parametrize("deep_gemm", [False, True], ids=["from the scales", "by an identity"])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_mla_reads_the_true_weights_for_its_absorbed_projections(deep_gemm, scale_dtype):
    pattern = torch.empty(1, 2, 1, dtype=scale_dtype)
    call, _ = case(shape=LinearSpec(256, 128), weight_scale=pattern)

    def store_as_v4_does(layer):
        layer.weight_scale_inv.data = call.weight_scale[0]

    layer = load(call, before_processing=store_as_v4_does)
    layer.quant_method.use_deep_gemm = deep_gemm
    expected = dequantize(call.weight[0], call.weight_scale[0], call.format.block).bfloat16()
    assert_rows_match(get_and_maybe_dequant_weights(layer, torch.bfloat16), expected)


def test_v4s_wo_a_is_laid_out_for_deep_gemm(monkeypatch):
    laid_out, deep_gemm = [], compat.DeepGemmFp8BlockLinearKernel
    monkeypatch.setattr(deep_gemm, "is_supported", lambda *_: (True, None))
    monkeypatch.setattr(
        deep_gemm, "process_weights_after_loading", lambda _, layer: laid_out.append(layer)
    )
    load(case()[0])
    assert laid_out == [
        load(case()[0], before_processing=lambda layer: setattr(layer, "is_bmm", True))
    ]


@pytest.fixture
def deep_gemm_calls(monkeypatch):
    """Its GEMM, its input's quantization and its layout of scales all need a card."""
    calls, kernel = [], compat.DeepGemmFp8BlockLinearKernel

    def gemm(self, A, B, As, Bs):
        calls.append((len(A), Bs.dtype))
        return multiply_as_deep_gemm(A, B, Bs).bfloat16()

    def pack(sf, **_):
        return as_deep_gemm_packs(sf[0].to(torch.float8_e8m0fnu))[None]

    monkeypatch.setattr(kernel, "is_supported", lambda *_: (True, None))
    monkeypatch.setattr(kernel, "apply_block_scaled_mm", gemm)
    monkeypatch.setattr(QuantFP8, "forward_cuda", lambda self, x: (x, None))
    monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", pack)
    monkeypatch.setattr(
        fp8_utils, "requant_weight_ue8m0_inplace", lambda *_, **__: calls.append("lossy")
    )
    monkeypatch.setattr(inspect.getmodule(kernel), "is_deep_gemm_e8m0_used", lambda: True)
    return calls


def test_a_ue8m0_checkpoints_large_batches_go_to_deep_gemm(deep_gemm_calls, tracing):
    ue8m0 = torch.empty(1, 2, 4, dtype=torch.float8_e8m0fnu)
    call, expected = case(129, LinearSpec(256, 512), weight_scale=ue8m0)
    layer = load(call._replace(weight_scale=call.weight_scale.float()), "block-ue8m0")
    assert isinstance(linear_kernel_of(layer), compat.DeepGemmFp8BlockLinearKernel)
    deep_gemm_calls.clear()
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_rows_match(traced(call.x[:5, 0]), expected[:5])
    traced(call.x[:, 0])
    assert deep_gemm_calls == [(129, torch.int32)]


def test_a_reload_in_the_kernels_layout_reaches_small_batches(deep_gemm_calls):
    ue8m0 = torch.empty(1, 2, 4, dtype=torch.float8_e8m0fnu)
    call, expected = case(3, LinearSpec(256, 512), weight_scale=ue8m0)
    layer = load(call._replace(weight_scale=call.weight_scale.float()), "block-ue8m0")
    deep_gemm_calls.clear()
    fourfold = (4 * call.weight_scale[0].float()).to(torch.float8_e8m0fnu)
    layer.weight_scale_inv.data.copy_(as_deep_gemm_packs(fourfold))
    assert_rows_match(layer(call.x[:, 0]), 4 * expected)
    assert deep_gemm_calls == []


@pytest.mark.parametrize("races", [False, True])
def test_deep_gemm_keeps_a_layer_whose_scales_we_would_misread(
    races, deep_gemm_calls, cache, monkeypatch, log
):
    def pack(sf, **_):
        return as_deep_gemm_packs(sf[0].flip(1).to(torch.float8_e8m0fnu))[None]

    def gemm(self, A, B, As, Bs):
        return multiply_as_deep_gemm(A, B, as_deep_gemm_packs(scale[0])).bfloat16()

    if races:
        fake_race(monkeypatch)
    scale = (2.0 ** torch.tensor([[[-9, -7, -5, -3]]])).to(torch.float8_e8m0fnu)
    call = normal_call(LinearSpec(128, 512), 3)._replace(weight_scale=scale.float())
    monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", pack)
    monkeypatch.setattr(compat.DeepGemmFp8BlockLinearKernel, "apply_block_scaled_mm", gemm)
    x = call.x[:, 0]
    assert torch.equal(load(call, "block-ue8m0")(x), gemm(None, x, call.weight[0], None, None))
    assert ["the two kernels' results differ" in line for line in log()] == [True]


def test_scales_that_are_not_ue8m0_as_the_config_says_are_reported(deep_gemm_calls, log):
    call, _ = case()
    load(call._replace(weight_scale=call.weight_scale * 1.1), "block-ue8m0")
    assert deep_gemm_calls[0] == "lossy" and "not UE8M0" in log()[0]


@pytest.mark.parametrize("shape", [LinearSpec(576, 128), LinearSpec(128, 192)], ids=str)
def test_a_shape_that_cutlass_rejects_never_reaches_it(monkeypatch, cutlass_calls, shape):
    call, expected = case(129, shape)
    assert_rows_match(load(call)(call.x[:, 0]), expected)
    assert cutlass_calls == []
    monkeypatch.setenv("SM12X_OPS", "moe")
    with pytest.raises(ValueError, match=r"multiples of 128|divisible by 128"):
        load(call, backend="cutlass")


def test_large_batches_go_to_cutlass_and_the_check_runs_at_load(cutlass_calls, log):
    call, expected = case(129)
    layer = load(call)
    assert "self-check passed" in log()[0]
    layer(call.x[:, 0])
    assert_rows_match(layer(call.x[:128, 0]), expected[:128])
    assert cutlass_calls == [4, 129]  # The first is the comparison.


def test_a_fused_producer_may_quantize_the_input_as_it_would_for_cutlass():
    call, _ = case()
    ours, cutlass = (linear_kernel_of(load(call, backend=name)) for name in ("auto", "cutlass"))
    assert type(cutlass) is compat.CutlassFp8BlockLinearKernel
    assert ours.input_quant_key() == cutlass.input_quant_key()
    for setting in ("group_shape", "column_major_scales", "use_ue8m0"):
        assert getattr(ours.quant_fp8, setting) == getattr(cutlass.quant_fp8, setting)


def test_one_compiled_graph_serves_both_kernels(cutlass_calls, tracing):
    call, expected = case(200)
    layer = torch.compile(load(call), fullgraph=True, backend="aot_eager")
    x = call.x[:, 0].clone()
    torch._dynamo.mark_dynamic(x, 0)
    layer(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_rows_match(layer(x[:5].clone()), expected[:5])
    assert cutlass_calls == [4, 200]


def test_a_variant_that_fails_the_self_check_never_serves(monkeypatch, cutlass_calls, log):
    monkeypatch.setattr(linear_op, "execute", lambda call, out, plan: out.zero_())
    call, _ = case()
    load(call)(call.x[:, 0])
    assert cutlass_calls == [3] and "SELF-CHECK FAILED" in log()[0]


@pytest.mark.parametrize(
    ("backend", "environment", "reason"),
    [
        ("triton", {}, "triton was asked for"),
        ("auto", {"SM12X_OPS": "moe"}, "SM12X_OPS leaves out linear"),
        ("auto", {"VLLM_BATCH_INVARIANT": "1"}, "batch invariance"),
        ("auto", {"SM12X_PLUGIN": "0"}, None),
    ],
)
def test_left_to_vllm_with_one_line(monkeypatch, log, backend, environment, reason):
    for variable, value in (
        environment | {"VLLM_DISABLED_KERNELS": compat.DeepGemmFp8BlockLinearKernel.__name__}
    ).items():
        monkeypatch.setenv(variable, value)
    assert type(linear_kernel_of(load(case()[0], backend=backend))) is not OURS
    assert [reason in line for line in log()] == ([True] if reason else [])
