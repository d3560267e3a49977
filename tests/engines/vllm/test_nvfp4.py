"""NVFP4, MXFP4 and MX-FP6 checkpoints through vLLM's loaders, down to our kernels."""

import dataclasses

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.kernels.linear import nvfp4 as dense_kernels
from vllm.model_executor.layers.fused_moe import utils
from vllm.model_executor.layers.fused_moe.experts import flashinfer_cutlass_moe
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

from sm12x_plugin.autotune import synthetic
from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import MXFP4, MXFP6_E2M3, NVFP4
from sm12x_plugin.engines.vllm import compat, server, standalone
from sm12x_plugin.engines.vllm.ops import moe
from sm12x_plugin.engines.vllm.standalone import experts_of, forward, linear_kernel_of
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.reference import dequantize_weights
from tests.engines.vllm.gate_probe import without_humming_setup
from tests.layers import assert_rows_match, normal_case, worst_row_error
from tests.measuring import fake_race
from tests.support import fp4_kernels, linears, vllm_linears
from tests.support.fp4_kernels import experts_case
from tests.support.tiers import tiered
from tests.support.tunings import path_here
from tests.support.vllm_layers import config_of_at_most, load

pytestmark = pytest.mark.usefixtures("worker", "cache")

SHAPE, BF16 = MoeSpec(2, 2, 128, 64), torch.bfloat16
HAS_FP6 = pytest.mark.skipif(compat.ENGINE.is_among("<0.35"), reason="it loads no FP6")
W4A4 = ["modelopt-nvfp4", "compressed-nvfp4"]


@pytest.fixture(autouse=True)
def theirs(monkeypatch):
    """The batch sizes that reached vLLM's kernels."""
    kernels = fp4_kernels.Kernels()
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(flashinfer_cutlass_moe, "flashinfer_cutlass_fused_moe", kernels.experts)
    monkeypatch.setattr(utils, "_nvfp4_quantize", fp4_kernels.quantize)
    for module in (_custom_ops, dense_kernels.base, dense_kernels.flashinfer):
        monkeypatch.setattr(module, "scaled_fp4_quant", fp4_kernels.quantize, raising=False)
    monkeypatch.setattr(dense_kernels.flashinfer, "flashinfer_scaled_fp4_mm", kernels.multiply)
    return kernels.calls


def test_the_packing_is_vllms_own():
    call = linears.exact_call(LinearSpec(32, 128, NVFP4), 1)
    weight, scale = call.weight[0], call.weight_scale[0]
    expected = dequantize_to_dtype(weight, scale, torch.tensor(0.5), torch.float32, swizzle=False)
    assert torch.equal(dequantize_weights(NVFP4, weight, scale) / 2, expected)


@HAS_FP6
@pytest.mark.newest
def test_the_fp6_packing_is_that_of_compressed_tensors():
    from compressed_tensors.compressors.mxfp6.helpers import unpack_fp6_from_uint8

    packed = torch.randperm(256 * 96).byte().view(256, 96)
    ours = dequantize_weights(MXFP6_E2M3, packed, torch.full((256, 4), 127, dtype=torch.uint8))
    assert torch.equal(ours, unpack_fp6_from_uint8(packed, 256, 128, torch.float32))


@pytest.mark.parametrize("name", tiered(W4A4, always=W4A4[:1]))
def test_flashinfer_keeps_its_layout_and_the_large_batches(name, theirs):
    whole, batch = experts_case(SHAPE, 129)
    layer, expected = load(whole, name), reference_moe(whole, batch)
    assert isinstance(experts_of(layer), flashinfer_cutlass_moe.FlashInferExperts)
    held = {tensor.data_ptr(): tensor.nbytes for tensor in layer.parameters()}
    assert sum(held.values()) < 1.02 * 9 / 16 * 3 * 2 * 128 * 64
    assert_rows_match(forward(layer, batch._make(t[:2] for t in batch)), expected[:2])
    theirs.clear()
    assert_rows_match(forward(layer, batch._make(t[:1] for t in batch)), expected[:1])
    assert_rows_match(forward(layer, batch), expected)
    assert theirs == [129]


@pytest.mark.newest
def test_the_two_are_compared_on_inputs_that_flashinfer_does_not_clip(theirs, monkeypatch):
    monkeypatch.setattr(synthetic, "_LARGEST_INPUT", 0.25)
    whole, batch = normal_case(SHAPE, "nvfp4", 1)
    layer = load(whole, "modelopt-nvfp4")
    assert_rows_match(forward(layer, batch), reference_moe(whole, batch))
    assert 1 not in theirs


@pytest.mark.parametrize("name", tiered(W4A4, always=W4A4[:1], newest=W4A4))
def test_gate_and_up_keep_their_own_global_scales(name, theirs, log):
    whole, batch = experts_case(SHAPE, 2, one_global_scale=False)
    layer, expected = load(whole, name), reference_moe(whole, batch)
    assert_rows_match(forward(layer, batch), expected)
    merged = dataclasses.replace(whole, w13_global_scale=whole.w13_global_scale[:, 0])
    assert worst_row_error(reference_moe(merged, batch), expected) > 0.1
    assert "two global scales" in log()[0] and not theirs


@pytest.mark.parametrize("name", ["modelopt-nvfp4-weights", "compressed-nvfp4-weights"])
def test_a_weight_only_checkpoint_is_served_as_it_was_loaded(name, log):
    whole, batch = experts_case(SHAPE._replace(inner=48), 2)
    layer = load(whole, name)
    assert_rows_match(forward(layer, batch), reference_moe(whole, batch))
    assert torch.equal(layer.w13_weight, whole.w13) and experts_of(layer).weight_only
    assert ["NVFP4 MoE (E=2, H=128, I=48) runs on" in line for line in log()] == [True]
    # As a reload does it.
    layer.w2_weight_scale.data.copy_(2 * whole.w2_scale.float().clamp(max=224))
    layer.quant_method.process_weights_after_loading(layer)
    reloaded = dataclasses.replace(whole, w2_scale=layer.w2_weight_scale.data)
    assert_rows_match(forward(layer, batch), reference_moe(reloaded, batch))


@pytest.mark.newest
@pytest.mark.parametrize(
    ("expert_parallel", "ops"),
    [
        (True, ""),
        pytest.param(True, "moe", marks=pytest.mark.exhaustive),
        pytest.param(False, "", marks=pytest.mark.exhaustive),
    ],
)
def test_two_ranks_sum_to_the_whole_layer(expert_parallel, ops, monkeypatch):
    monkeypatch.setenv("SM12X_PREFER", ops)
    whole, batch = experts_case(MoeSpec(4, 2, 128, 128), 2)
    ranks = [load(whole, "modelopt-nvfp4", 2, rank, 2, expert_parallel) for rank in range(2)]
    assert [isinstance(experts_of(r), moe.Sm12xExperts) for r in ranks] == [bool(ops)] * 2
    assert_rows_match(sum(forward(r, batch) for r in ranks), reference_moe(whole, batch))


@pytest.mark.parametrize("name", tiered(W4A4, always=W4A4[:1]))
def test_a_share_that_flashinfer_rejects_is_ours_alone(name, theirs, log):
    whole, batch = experts_case(MoeSpec(2, 2, 128, 160), 2)
    assert_rows_match(forward(load(whole, name), batch), reference_moe(whole, batch))
    assert "multiples of 64" in log()[0] and not theirs


@pytest.mark.parametrize("name", [*W4A4, "modelopt-nvfp4-weights"])
def test_each_part_of_a_merged_dense_layer_keeps_its_global_scale(name, theirs, tracing):
    format = NVFP4._replace(weight_only=name not in W4A4)
    call, expected = linears.merged_nvfp4_case(format, 129)
    layer = vllm_linears.load(call, name, before_processing=linears.into_two_parts)
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_rows_match(traced(call.x[:2, 0]), expected[:2])
    if name in W4A4:
        assert_rows_match(layer(call.x[:, 0]), expected)
        assert theirs[-1] == 129


def test_without_nvcc_we_serve_every_batch_size(monkeypatch):
    experts = flashinfer_cutlass_moe.FlashInferExperts
    monkeypatch.setattr(experts, "_supports_current_device", lambda: False)
    layer = load(experts_case(SHAPE, 1)[0], "modelopt-nvfp4")
    assert experts_of(layer)._format == NVFP4


def test_a_backend_that_was_asked_for_keeps_the_layer(theirs, log):
    whole, batch = experts_case(SHAPE, 1)
    layer = load(whole, "modelopt-nvfp4", backend="flashinfer_cutlass")
    assert_rows_match(forward(layer, batch), reference_moe(whole, batch))
    assert theirs == [1] and ["was asked for" in line for line in log()] == [True]


@pytest.mark.parametrize("name", W4A4)
def test_dense_layers_are_shared_with_flashinfer(name, theirs, tracing):
    call = linears.normal_call(LinearSpec(160, 160, NVFP4), 129)
    call = call._replace(bias=call.x[0])
    layer, expected = vllm_linears.load(call, name), reference_linear(call, BF16)[:, 0]
    theirs.clear()
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_rows_match(traced(call.x[:5, 0]), expected[:5])
    assert_rows_match(traced(call.x[:, 0]), expected)
    assert theirs == [129]


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("modelopt-nvfp4-weights", NVFP4),
        ("compressed-nvfp4-weights", NVFP4),
        ("compressed-mxfp4", MXFP4),
        pytest.param("compressed-mxfp6", MXFP6_E2M3, marks=[pytest.mark.newest, HAS_FP6]),
    ],
)
def test_dense_layers_that_vllm_would_repack_stay_as_loaded(name, format, tracing):
    call = linears.exact_call(LinearSpec(64, 160, format), 3, bias=torch.empty((), dtype=BF16))
    with without_humming_setup():
        layer = vllm_linears.load(call, name)
    assert torch.equal(layer.weight, call.weight[0])
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_rows_match(traced(call.x[:, 0]), reference_linear(call, BF16)[:, 0])


@pytest.mark.newest
def test_the_race_may_give_a_dense_layer_to_marlin(monkeypatch):
    def repack(layer):
        widened = dequantize_weights(NVFP4, layer.weight, layer.weight_scale)
        layer.weight.data = (widened * layer.weight_global_scale).to(BF16)

    def apply(_, layer, x, bias=None):
        return x @ layer.weight.T

    monkeypatch.setattr(dense_kernels.marlin, "prepare_fp4_layer_for_marlin", repack)
    monkeypatch.setattr(dense_kernels.marlin.MarlinNvFp4LinearKernel, "apply_weights", apply)
    fake_race(monkeypatch).theirs = lambda _: 5.0
    limits = config_of_at_most(2)
    monkeypatch.setattr(server, "last_config", lambda: limits)
    layer = vllm_linears.load(
        linears.exact_call(LinearSpec(64, 128, NVFP4), 1), W4A4[0] + "-weights"
    )
    assert layer.weight.dtype == BF16 and "apply_weights" not in vars(linear_kernel_of(layer))
    (timing,) = tuning.read(path_here()).timings
    assert timing.layer.endswith("weight-only")


@pytest.mark.newest
@pytest.mark.parametrize(
    "layer", [SHAPE._replace(format=NVFP4), LinearSpec(64, 128, NVFP4)], ids=str
)
def test_bench_loads_vllms_own_layer(layer, theirs, monkeypatch):
    from sm12x_plugin.autotune.layer_bench import LayerBench
    from sm12x_plugin.ops.base import op_for

    monkeypatch.setenv("SM12X_OPS", "none")
    bench = LayerBench(op_for(layer), torch.device("cpu"), cold=False)
    ((name, run),) = standalone.load(layer, bench.copies, "flashinfer_cutlass")
    assert bench.error([run], 2, "uniform") < 0.02 and theirs == [2]
    described = compat.ENGINE.baseline_of(layer, "flashinfer_cutlass", name)
    assert described == compat.ENGINE.baseline("moe", "nvfp4", "flashinfer_cutlass")
