"""The gate on the expert counts of DeepSeek-V4's router, in front of vLLM's own kernel."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias

from tests.layers import DEVICE, seeded


@pytest.mark.parametrize("is_hashed", [False, True])
@pytest.mark.parametrize("experts", [24, 144, 160, 200, 520])
def test_a_pruned_model_routes(enabled, experts, is_hashed):
    logits = torch.randn(33, experts, generator=seeded(), device=DEVICE) * 4
    bias = torch.randn(experts, generator=seeded(1), device=DEVICE) - 10
    scores = torch.nn.functional.softplus(logits).sqrt()
    expected = (scores + bias).topk(6).indices.int()
    tokens = torch.arange(33, dtype=torch.int32, device=DEVICE)
    hashing = dict(input_tokens=tokens, hash_indices_table=expected) if is_hashed else {}
    weights, ids = fused_topk_bias(
        logits, logits, "sqrtsoftplus", None if is_hashed else bias, 6, True, **hashing
    )
    assert torch.equal(ids.sort().values, expected.sort().values)
    chosen = scores.gather(1, ids.long())
    torch.testing.assert_close(weights, chosen / chosen.sum(1, keepdim=True), rtol=1e-3, atol=1e-4)
