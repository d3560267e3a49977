"""The linear kernel class on a card, beside vLLM's CUTLASS kernel."""

import inspect
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from sm12x_plugin.core.formats import MXFP8, fp8_blocks
from sm12x_plugin.engines.vllm import compat, register, server
from sm12x_plugin.engines.vllm.ops import block_linear as adapter
from sm12x_plugin.engines.vllm.standalone import linear_kernel_of
from sm12x_plugin.ops.linear import op as linear_op
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.dtypes import scale_values
from tests.layers import mean_relative_error
from tests.support.linears import as_deep_gemm_packs, normal_call
from tests.support.vllm_layers import config_of_at_most
from tests.support.vllm_linears import load, project

SHAPE = LinearSpec(2112, 7168)


pytestmark = pytest.mark.usefixtures("enabled")


def in_a_graph(layer, x):
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    graph.replay()
    return out


@pytest.mark.parametrize("has_cutlass", [True, False], ids=["with CUTLASS", "as on sm_89"])
@pytest.mark.parametrize("sound", [True, False], ids=["sound", "failed self-check"])
def test_agrees_with_vllm_and_compiles_nothing_later(has_cutlass, sound, monkeypatch, compiled):
    call = normal_call(SHAPE, 1000)
    stock = load(call, backend="triton")
    if not has_cutlass:
        cutlass = inspect.getmodule(compat.CutlassFp8BlockLinearKernel)
        monkeypatch.setattr(cutlass, "CUTLASS_BLOCK_FP8_SUPPORTED", False)
    if not sound:
        monkeypatch.setattr(linear_op, "execute", lambda call, out, plan: out.zero_())
    ours = load(call)
    assert isinstance(linear_kernel_of(ours), adapter.Sm12xLinearKernel)
    compiled.clear()
    for tokens in (1, 2, 16, 17, 128, 129, 999):
        x = call.x[-tokens:, 0]
        assert mean_relative_error(in_a_graph(ours, x), stock(x)) < 0.001, tokens
    assert not [build for build in compiled if build.startswith(("linear_", "sum_parts"))]


@pytest.mark.parametrize(
    ("tokens", "graphed", "on_cutlass"), [(16, True, False), (16, False, True), (129, True, True)]
)
def test_large_and_eager_batches_get_cutlasss_own_bits(tokens, graphed, on_cutlass):
    call = normal_call(SHAPE, tokens)
    x, ours = call.x[:, 0], load(call)
    out = in_a_graph(ours, x) if graphed else ours(x)
    assert torch.equal(out, load(call, backend="cutlass")(x)) is on_cutlass


def beside_deep_gemm():
    """By token count, the error against DeepGEMM and against the reference."""
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1")
    register()
    call = normal_call(SHAPE, 129)
    call = call._replace(weight_scale=call.weight_scale.log2().round().exp2())
    ours, stock = (load(call, "block-ue8m0", backend) for backend in ("auto", "deep_gemm"))
    assert torch.equal(ours.weight.view(torch.uint8), call.weight[0].view(torch.uint8))
    expected, results = reference_linear(call, torch.bfloat16)[:, 0], {}
    for tokens in (1, 128, 129):
        out, theirs = in_a_graph(ours, call.x[:tokens, 0]), stock(call.x[:tokens, 0])
        results[tokens] = (
            mean_relative_error(out, theirs),
            mean_relative_error(out, expected[:tokens]),
        )
    return results


def test_a_ue8m0_checkpoints_large_batches_go_to_deep_gemm(monkeypatch):
    """In a process of its own, as vLLM looks for DeepGEMM only once."""
    monkeypatch.delenv("VLLM_USE_DEEP_GEMM")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        results = process.submit(beside_deep_gemm).result()
    assert results[1][1] < 0.001 and results[128][1] < 0.001
    # DeepGEMM rounds the input's scales to powers of two, so it is further from the reference.
    assert results[129][0] < 0.001 < results[129][1] < 0.05


@pytest.mark.parametrize("blocks", [1, 4, 7, 56])
def test_deep_gemm_packs_scales_as_the_other_tests_do(blocks):
    from vllm.third_party.deep_gemm.utils.layout import (
        get_mn_major_tma_aligned_packed_ue8m0_tensor as pack,
    )

    scale = torch.randint(100, 140, (3, blocks), dtype=torch.uint8, device="cuda")
    real, ours = pack(scale_values(scale).repeat_interleave(128, dim=0)), as_deep_gemm_packs(scale)
    assert torch.equal(real, ours) and (blocks <= 4 or real.stride() == ours.stride())


def test_an_mxfp8_layer_races_vllms_kernel(raced, monkeypatch):
    limits = config_of_at_most(8192)
    monkeypatch.setattr(server, "last_config", lambda: limits)
    call = normal_call(LinearSpec(5120, 2048, MXFP8), 300)
    layer, expected = load(call, "mxfp8"), reference_linear(call, torch.bfloat16)[:, 0]
    assert {1, 8192} < set(raced().tokens)
    for tokens in (1, 16, 300):
        # Marlin keeps 16-bit activations, which the reference rounds.
        assert mean_relative_error(in_a_graph(layer, call.x[:tokens, 0]), expected[:tokens]) < 0.04


def test_v4s_wo_a_races_deep_gemm(raced):
    call = normal_call(LinearSpec(1024, 4096, fp8_blocks((128, 128), True), groups=4), 16)
    layer = torch.nn.Module()
    layer.weight, layer.weight_scale, layer.group = call.weight, call.weight_scale, 128
    if torch.cuda.get_device_capability() > (9, 0):
        scales = call.weight_scale.to(torch.float8_e8m0fnu)
        layer.weight_scale = torch.stack([as_deep_gemm_packs(scale).T for scale in scales]).mT
    theirs = project(layer, call.x)  # An eager call stays on DeepGEMM.
    assert raced().layer.endswith("groups=4")
    assert mean_relative_error(in_a_graph(lambda x: project(layer, x), call.x), theirs) < 0.002
