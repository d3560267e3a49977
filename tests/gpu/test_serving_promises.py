"""CUDA graphs, and no compilation after the first call."""

import pytest
import torch

from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe_block.op import MoeBlockOp
from sm12x_plugin.runtime.device import device_of
from tests.layers import (
    DEVICE,
    FP8_FORMATS,
    MX_FORMATS,
    assert_rows_match,
    call,
    exact_case,
    expected_of_call,
    normal_case,
    seeded,
)
from tests.support.blocks import REAL_BLOCKS
from tests.support.plans import plan_for

SHAPE = MoeSpec(32, 3, 1024, 256, global_experts=64)


@pytest.mark.parametrize("tokens", [1, 8, 64, 700, 4097])
@pytest.mark.parametrize("format", [*FP8_FORMATS, *MX_FORMATS, "nvfp4"])
def test_a_graph_replays_with_other_inputs_and_routing(format, tokens):
    layer, batch = exact_case(SHAPE, format, tokens)
    call(layer, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A wait for the GPU would raise here.
        out = call(layer, batch)
    for seed in (1, 2, 3):
        for captured, fresh in zip(
            batch, exact_case(SHAPE, format, tokens, seed=seed)[1], strict=True
        ):
            captured.copy_(fresh)
        graph.replay()
        assert_rows_match(out, expected_of_call(layer, batch))


def assert_overlap_changes_nothing(layer, first):
    """In a graph the launches overlap most, and each layer reuses the last one's scratch."""

    def stack(between):
        x = first
        for _ in range(4):
            x = layer(x)
            between()
        return x

    expected = stack(torch.cuda.synchronize)
    assert expected.any()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = stack(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("tokens", [1, 6, 16, 64, 1024])
@pytest.mark.parametrize("format", ["block", "tensor", "mxfp4", "nvfp4"])
def test_layers_back_to_back_do_not_race(format, tokens):
    layer, batch = normal_case(MoeSpec(256, 8, 2048, 512), format, tokens)
    assert_overlap_changes_nothing(lambda x: call(layer, batch, x=x), batch.x)


@pytest.mark.parametrize("tokens", [1, 3, 6, 16])
@pytest.mark.parametrize("name", ["v3", "v4"])
def test_blocks_back_to_back_do_not_race(name, tokens):
    op, generator = MoeBlockOp.of(REAL_BLOCKS[name]), seeded()
    weights, batch = op.weights(generator), next(op.batches(tokens, "model", generator))
    plan = plan_for(op.spec, tokens, device_of(DEVICE))
    assert_overlap_changes_nothing(lambda x: op.run(weights, batch._replace(x=x), plan), batch.x)


@pytest.mark.parametrize("format", [*FP8_FORMATS, *MX_FORMATS, "nvfp4"])
def test_nothing_compiles_after_the_first_call(format, compiled):
    layer, batch = exact_case(SHAPE._replace(inner=384), format, 4098)
    call(layer, batch._make(tensor[:3] for tensor in batch))
    assert compiled
    compiled.clear()
    for tokens in (1, 2, 15, 16, 17, 33, 255, 257, 4097):
        call(layer, batch._make(tensor[-tokens:] for tensor in batch))
    assert compiled == []
