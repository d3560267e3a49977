"""What reaches vLLM's router and FlashInfer's b12x experts. tests/gpu runs the real router."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.experts.flashinfer_b12x_moe import FlashInferB12xExperts

pytestmark = pytest.mark.usefixtures("enabled")


@pytest.mark.parametrize(("experts", "built_for"), [(24, 32), (144, 192), (256, 256), (384, 384)])
def test_a_pruned_router_gets_a_count_that_it_is_built_for(experts, built_for):
    logits, bias = torch.randn(3, experts) - 30, -torch.rand(experts) * 50
    with mock.patch.object(torch.ops._moe_C, "topk_softplus_sqrt", create=True) as kernel:
        ops.topk_hash_softplus_sqrt(None, None, None, logits, True, 1.5, bias)
    got_logits, _, _, got_bias = kernel.call_args.args[3:7]
    assert got_logits.shape == (3, built_for) and torch.equal(got_logits[:, :experts], logits)
    scores = torch.nn.functional.softplus(got_logits).sqrt() + got_bias
    assert scores.topk(experts).indices.max() == experts - 1


def test_padding_rows_reach_b12x_as_real_experts_without_weight():
    experts = mock.Mock(_wrapper=mock.Mock(**{"run.return_value": torch.zeros(2, 4)}))
    ids, weights = torch.tensor([[3, 5], [-1, -1]]), torch.tensor([[0.25, 0.75], [torch.nan, 1]])
    FlashInferB12xExperts.apply(experts, torch.empty(2, 4), *[None] * 3, weights, ids, *[None] * 9)
    call = SimpleNamespace(**experts._wrapper.run.call_args.kwargs)
    assert call.token_selected_experts.tolist() == [[3, 5], [0, 1]]
    assert call.token_final_scales.tolist() == [[0.25, 0.75], [0, 0]]
