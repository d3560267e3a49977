"""NVFP4 checkpoints through SGLang's loaders, down to our kernels in the interpreter."""

import dataclasses
import tempfile
from pathlib import Path

import pytest
import torch

from sm12x_plugin.autotune.synthetic import linear_tensors
from sm12x_plugin.core import toolkit
from sm12x_plugin.core.formats import NVFP4
from sm12x_plugin.engines.sglang import compat, standalone
from sm12x_plugin.engines.sglang.standalone import forward
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.formats import write_format
from tests.layers import assert_rows_match
from tests.support import fp4_kernels, linears
from tests.support.fp4_kernels import experts_case

SHAPE, BF16 = MoeSpec(2, 2, 128, 64), torch.bfloat16
W4A4 = ["modelopt-nvfp4", "compressed-nvfp4"]


@pytest.fixture(autouse=True)
def theirs(enabled, monkeypatch):
    """The batch sizes that reached SGLang's kernels."""
    from sglang.srt.layers import moe
    from sglang.srt.layers.moe import utils
    from sglang.srt.layers.moe.moe_runner import flashinfer_cutlass as runner
    from sglang.srt.layers.quantization import modelopt_quant
    from sglang.srt.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w4a4_nvfp4,
    )

    kernels = fp4_kernels.Kernels()
    if compat.ENGINE.is_among("<1"):  # As the plugin's gate has it in a launcher.
        cutlass = utils.MoeRunnerBackend.FLASHINFER_CUTLASS
        for module in (modelopt_quant, moe):
            monkeypatch.setattr(module, "get_moe_runner_backend", lambda: cutlass)
    _, activations = runner._flashinfer_cutlass_fused_moe()
    monkeypatch.setattr(
        runner, "_flashinfer_cutlass_fused_moe", lambda: (kernels.experts, activations)
    )
    for module in (modelopt_quant, compressed_tensors_w4a4_nvfp4):
        monkeypatch.setattr(module, "fp4_quantize", fp4_kernels.quantize)
        monkeypatch.setattr(module, "fp4_gemm", kernels.multiply)
    monkeypatch.setattr(modelopt_quant, "prepare_nvfp4_layer_for_marlin", None)  # It needs nvcc.
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(toolkit, "has_nvcc", lambda: True)
    return kernels.calls


def load(whole, name, **options):
    from tests.support import sglang_layers

    return sglang_layers.load(whole, name, **options)


def stored_bytes(layer):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in layer.parameters()}.values())


@pytest.mark.parametrize("name", W4A4)
def test_flashinfer_keeps_its_layout_and_the_large_batches(name, theirs):
    whole, batch = experts_case(SHAPE, 129)
    layer, expected = load(whole, name, routed_scaling_factor=2.5), reference_moe(whole, batch)
    assert stored_bytes(layer) < 1.02 * 9 / 16 * 3 * 2 * 128 * 64
    assert_rows_match(forward(layer, batch._make(t[:2] for t in batch)), expected[:2])
    theirs.clear()
    assert_rows_match(forward(layer, batch._make(t[:1] for t in batch)), expected[:1])
    assert_rows_match(forward(layer, batch), expected)
    assert theirs == [129]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("modelopt-nvfp4", "two global scales"),
        ("modelopt-nvfp4-weights", "weight-only checkpoint's activations"),
        pytest.param("compressed-nvfp4", "two global scales", marks=pytest.mark.exhaustive),
        pytest.param("compressed-nvfp4", "no nvcc", marks=pytest.mark.newest),
    ],
)
def test_we_serve_every_batch_size_where_flashinfer_is_less_exact(
    name, reason, theirs, log, monkeypatch
):
    monkeypatch.setattr(toolkit, "has_nvcc", lambda: reason != "no nvcc")
    whole, batch = experts_case(SHAPE, 2, one_global_scale=reason != "two global scales")
    layer = load(whole, name)
    assert stored_bytes(layer) < 1.02 * 9 / 16 * 3 * 2 * 128 * 64
    assert_rows_match(forward(layer, batch), reference_moe(whole, batch))
    assert reason in log()[0] and not theirs


@pytest.mark.newest
def test_in_place_of_marlin_the_routed_scaling_factor_is_applied():
    whole, batch = experts_case(SHAPE, 2)
    layer = load(whole, "compressed-nvfp4-weights", routed_scaling_factor=2.5)
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    expected = reference_moe(dataclasses.replace(whole, output_scale=2.5), batch)
    assert_rows_match(forward(layer, batch), expected)


@pytest.mark.newest
@pytest.mark.parametrize(
    "expert_parallel", [pytest.param(False, marks=pytest.mark.exhaustive), True]
)
def test_two_ranks_sum_to_the_whole_layer(expert_parallel, theirs):
    whole, batch = experts_case(MoeSpec(4, 2, 128, 128), 3)
    options = dict(ranks=2, expert_parallel=expert_parallel)
    ranks = [load(whole, "modelopt-nvfp4", rank=rank, **options) for rank in range(2)]
    assert_rows_match(sum(forward(r, batch) for r in ranks), reference_moe(whole, batch))
    assert 3 not in theirs


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(apply_router_weight_on_input=True), "router weights"),
        (dict(gemm1_clamp_limit=7), "limit"),
    ],
)
def test_what_we_cannot_run_stays_with_sglang(options, reason, log):
    assert load(experts_case(SHAPE, 1)[0], "modelopt-nvfp4", **options).quant_method.sm12x is None
    assert [reason in line for line in log()] == [True]


@pytest.mark.parametrize(("name", "reached"), [(W4A4[0], [129]), ("modelopt-nvfp4-weights", [])])
def test_dense_layers(name, reached, theirs):
    call = linears.normal_call(LinearSpec(160, 160, NVFP4), 129)
    with tempfile.TemporaryDirectory() as root:
        quantization = standalone.quantization_of(write_format(Path(root), name))
    layer, expected = standalone.load_linear(quantization, call), reference_linear(call, BF16)[:, 0]
    theirs.clear()
    assert_rows_match(layer(call.x[:5, 0])[0], expected[:5])
    assert_rows_match(layer(call.x[:, 0])[0], expected)
    assert theirs == reached


def test_a_share_that_flashinfer_rejects_is_ours_alone(theirs, log):
    whole, batch = experts_case(MoeSpec(2, 2, 128, 160), 2)
    assert_rows_match(forward(load(whole, W4A4[0]), batch), reference_moe(whole, batch))
    assert "multiples of 64" in log()[0] and not theirs


@pytest.mark.parametrize(
    ("name", "reached"), [(W4A4[0], [129]), (W4A4[1], [2, 129]), ("modelopt-nvfp4-weights", [])]
)
def test_each_part_of_a_merged_dense_layer_keeps_its_global_scale(name, reached, theirs, tmp_path):
    call, expected = linears.merged_nvfp4_case(NVFP4._replace(weight_only=name not in W4A4), 129)
    quantization = standalone.quantization_of(write_format(tmp_path, name))
    layer = compat.ReplicatedLinear(
        128, 128, params_dtype=BF16, quant_config=quantization, prefix="proj"
    )
    for parameter, tensor in linear_tensors(call, layer):
        parameter.data.copy_(tensor)
    layer.bias.data.copy_(call.bias[0])
    linears.into_two_parts(layer)
    layer.quant_method.process_weights_after_loading(layer)
    theirs.clear()
    assert_rows_match(layer(call.x[:2, 0])[0], expected[:2])
    assert_rows_match(layer(call.x[:, 0])[0], expected)
    assert theirs == reached
