"""The MoE block on a card, beside vLLM's own router, shared expert and sum."""

import pytest
import torch
from vllm.v1.worker import workspace

from sm12x_plugin.engines.vllm.ops import moe_block as adapter
from sm12x_plugin.ops.moe_block import synthetic
from sm12x_plugin.ops.moe_block.op import MoeBlockOp
from sm12x_plugin.ops.moe_block.reference import reference_block
from tests.layers import DEVICE, mean_relative_error, seeded
from tests.support.blocks import REAL_BLOCKS, run_poisoned
from tests.support.vllm_blocks import load_block


@pytest.fixture(autouse=True)
def _worker(enabled, monkeypatch):
    monkeypatch.setenv("SM12X_PREFER", "moe")
    workspace.init_workspace_manager(DEVICE)
    yield
    workspace.reset_workspace_manager()


@pytest.mark.parametrize("name", ["v3", "v4", "v4-hash"])
def test_it_routes_as_vllm_does_and_a_graph_replays_it(name, compiled):
    spec, generator = REAL_BLOCKS[name], seeded()
    op = MoeBlockOp.of(spec)
    module, run = load_block(op.weights(generator))

    def fresh(tokens):
        return synthetic.normal_tokens(spec, op.like, tokens, generator)

    run(fresh(64))
    block, weights = module.experts._forward_impl, adapter.weights_of(module.experts)
    compiled.clear()
    alike = []
    for tokens in (1, 2, 6, 15, 16):
        batch, graph = fresh(tokens), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = run(batch)
        plan = block.planned(batch.x, batch.token_ids)[2]
        for _ in range(8):
            for captured, new in zip(batch, fresh(tokens), strict=True):
                if captured is not None:
                    captured.copy_(new)
            graph.replay()
            ours, scratch = run_poisoned(weights, batch, plan)
            assert torch.equal(out, ours) and compiled == []
            assert mean_relative_error(out, reference_block(weights, batch, plan.experts)) < 0.02
            theirs = block.route(batch).topk_ids
            alike += (scratch.ids.sort().values == theirs.sort().values).all(1).tolist()
            compiled.clear()  # vLLM's router may have kernels of its own.
    print(f"{sum(alike)} of {len(alike)} tokens have the same experts")
    assert sum(alike) >= 0.98 * len(alike)
    assert mean_relative_error(out, block.in_parts(batch)) < 0.05
