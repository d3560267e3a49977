"""The experts class on a card, beside vLLM's Triton kernel."""

import pytest
import torch
from vllm.v1.worker import workspace

from sm12x_plugin.engines.vllm.ops import moe as adapter
from sm12x_plugin.engines.vllm.standalone import experts_of, forward
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.layers import (
    DEVICE,
    FP8_FORMATS,
    assert_rows_match,
    exact_case,
    expected_of_call,
    mean_relative_error,
    normal_case,
)
from tests.support.vllm_layers import load, modular_kernel

SHAPE = MoeSpec(32, 4, 1024, 256)


@pytest.fixture(autouse=True)
def _worker(enabled, monkeypatch):
    workspace.init_workspace_manager(DEVICE)
    yield
    workspace.reset_workspace_manager()


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_agrees_with_vllms_triton_kernel(format):
    layer, batch = normal_case(SHAPE, format, 1000)
    experts, ours = modular_kernel(layer, SHAPE.top_k)
    _, stock = modular_kernel(layer, SHAPE.top_k, moe_backend="triton")
    assert isinstance(experts, adapter.Sm12xExperts)
    for tokens in (1000, 200, 33, 1):
        part = batch._make(tensor[:tokens] for tensor in batch)
        assert mean_relative_error(ours(part), stock(part)) < 0.05, tokens


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_the_start_up_check_leaves_nothing_to_compile(format, compiled):
    layer, batch = exact_case(SHAPE._replace(global_experts=64), format, 2000)
    _, run = modular_kernel(layer, SHAPE.top_k)
    run(batch)
    compiled.clear()
    for tokens in (1, 15, 33, 257, 1999):
        part = batch._make(tensor[-tokens:] for tensor in batch)
        assert_rows_match(run(part), reference_moe(layer, part))
    assert compiled == []


@pytest.mark.parametrize(
    ("name", "format", "expert_parallel"),
    [("v4-flash", "mxfp4", False), ("v4-flash", "mxfp4", True), ("mxfp8", "mxfp8", False)],
)
def test_two_ranks_of_v4_flashs_size_through_the_loader(name, format, expert_parallel, compiled):
    whole, batch = exact_case(
        MoeSpec(256, 6, 4096, 2048), format, 600, activation=Activation(limit=10.0)
    )
    ranks = [load(whole, name, 6, rank, 2, expert_parallel) for rank in range(2)]
    assert all(isinstance(experts_of(layer), adapter.Sm12xExperts) for layer in ranks)
    forward(ranks[0], batch)
    compiled.clear()
    for tokens in (600, 64, 4, 1):
        part = batch._make(tensor[:tokens] for tensor in batch)
        # vLLM's output may lie in the workspace, which the next rank reuses.
        summed = sum(forward(layer, part).clone() for layer in ranks)
        assert_rows_match(summed, expected_of_call(whole, part))
    assert compiled == []


@pytest.mark.parametrize("global_experts", [None, 64])
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_after_a_failed_self_check_vllms_kernel_serves(format, global_experts, monkeypatch):
    monkeypatch.setattr(moe_op, "execute", lambda layer, batch, out, *_: out.zero_())
    layer, batch = normal_case(SHAPE._replace(global_experts=global_experts), format, 33)
    _, run = modular_kernel(layer, SHAPE.top_k)
    run(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(batch)
    graph.replay()
    assert mean_relative_error(out, reference_moe(layer, batch)) < 0.05
