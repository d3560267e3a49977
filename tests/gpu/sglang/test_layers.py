"""SGLang's runner and linear dispatch on a card, beside the references and its own kernels."""

import dataclasses

import pytest
import torch

from sm12x_plugin.engines.sglang.ops import linear
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import SILU_THEN_CLAMP, Activation, MoeSpec
from sm12x_plugin.runtime.dtypes import FP8
from tests.engines.processes import plugin
from tests.layers import (
    FP8_FORMATS,
    assert_rows_match,
    exact_case,
    mean_relative_error,
    normal_case,
)
from tests.support.linears import exact_call, normal_call

pytestmark = pytest.mark.usefixtures("enabled")

SHAPE = MoeSpec(33, 5, 1024, 256)
# SGLang's description, and what it means for the op.
MEANINGS = {
    "plain": ({}, {}),
    "factor": (dict(routed_scaling_factor=2.5), dict(output_scale=2.5)),
    "weight on input": (dict(apply_router_weight_on_input=True), dict(weight_gate_up=True)),
    "clamp, then silu": (dict(swiglu_limit=10), dict(activation=Activation(limit=10.0))),
    "silu, then clamp": (
        dict(gemm1_clamp_limit=1.0),
        dict(activation=Activation(SILU_THEN_CLAMP, 1.0)),
    ),
}


def runner(layer, **config):
    from tests.support.sglang_layers import runner_for

    return runner_for(layer, SHAPE.top_k, **config)


@pytest.mark.parametrize("meaning", MEANINGS)
@pytest.mark.parametrize("format", ["block", "channel"])
def test_a_graph_replays_in_place_with_other_inputs_and_routing(format, meaning, compiled):
    config, changes = MEANINGS[meaning]
    layer, _ = exact_case(SHAPE, format, 1)
    run, meant = runner(layer, **config), dataclasses.replace(layer, **changes)
    run(exact_case(SHAPE, format, 2)[1])
    compiled.clear()
    for tokens in (1, 33, 700):
        batch = exact_case(SHAPE, format, tokens)[1]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run(batch)
        for seed in (1, 2):
            fresh = exact_case(SHAPE, format, tokens, seed=seed)[1]
            fresh.topk_ids[-1, 0] = -1
            if changes.get("weight_gate_up"):  # Powers of two keep the sums exact.
                fresh.topk_weights.log2_().round_().exp2_()
            torch._foreach_copy_(list(batch), list(fresh))
            graph.replay()
            assert_rows_match(batch.x, reference_moe(meant, fresh))
    assert compiled == []


@pytest.mark.parametrize(
    ("format", "config"),
    [(format, {}) for format in FP8_FORMATS]
    + [("block", config) for config, _ in MEANINGS.values() if config]
    + [("block", dict(no_combine=True, routed_scaling_factor=2.5))],
    ids=str,
)
def test_agrees_with_sglangs_triton_kernel(format, config, monkeypatch):
    layer, batch = normal_case(SHAPE, format, 300)
    run = runner(layer, inplace=False, **config)
    for tokens in (300, 33, 1):
        part = batch._make(tensor[:tokens] for tensor in batch)
        with plugin(enabled=False):
            stock = run(part)
        ours = run(part)
        assert ours.shape == stock.shape and mean_relative_error(ours, stock) < 0.05, tokens
    assert runs_ours()


@pytest.mark.parametrize(("name", "format"), [("v4-flash", "mxfp4"), ("mxfp8", "mxfp8")])
def test_two_ranks_of_mx_experts_through_the_loader(name, format, monkeypatch):
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    from sm12x_plugin.engines.sglang.standalone import forward
    from tests.support.sglang_layers import load

    # SGLang refuses a whole MXFP8 model below 10.0, for its dense layers' sake.
    monkeypatch.setattr(Fp8Config, "get_min_capability", lambda self: 89)
    shape = MoeSpec(64, 6, 4096, 2048)
    whole, batch = exact_case(shape, format, 300, activation=Activation(limit=10.0))
    ranks = [load(whole, name, 6, rank, 2) for rank in range(2)]
    for tokens in (300, 16, 1):
        part = batch._make(tensor[:tokens] for tensor in batch)
        assert_rows_match(sum(forward(layer, part) for layer in ranks), reference_moe(whole, part))


def test_a_linear_layer_agrees_with_sglangs_triton_kernel():
    from sglang.srt.layers.quantization import fp8_utils

    call = normal_call(LinearSpec(2112, 7168), 300)
    ours = fp8_utils.dispatch_w8a8_block_fp8_linear([128, 128])
    for tokens in (300, 16, 1):
        operands = call.x[:tokens, 0], call.weight[0], [128, 128], call.weight_scale[0]
        stock = fp8_utils.triton_w8a8_block_fp8_linear(*operands)
        assert mean_relative_error(ours(*operands), stock) < 0.01, tokens
    assert runs_ours()


@pytest.mark.parametrize("tokens", [1, 16, 700])
def test_wo_a_in_a_graph(tokens, monkeypatch):
    monkeypatch.setenv("SM12X_FORCE", "1")
    call = exact_call(LinearSpec(1024, 4096, groups=4), tokens, FP8)
    operands = call.x, call.x_scale, call.weight, call.weight_scale
    linear.wo_a_einsum(None, *operands, (1, 128, 128))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear.wo_a_einsum(None, *operands, (1, 128, 128))
    graph.replay()
    assert_rows_match(out, reference_linear(call, torch.bfloat16))
    assert runs_ours()


def runs_ours():
    return any(layer.is_taken for layer in linear.SERVER.layers.values())
