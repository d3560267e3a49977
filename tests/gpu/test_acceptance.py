"""The grids and tolerances with which the engines accept an FP8 MoE kernel."""

import itertools

import pytest
import torch

from sm12x_plugin.moe.layer import Shape
from sm12x_plugin.moe.reference import reference_moe
from sm12x_plugin.moe.synthetic import normal_batch
from tests.layers import call, mean_relative_error, normal_case, seeded


def results(shape, scheme, sizes, dtype=torch.bfloat16):
    """Inputs are normal / 10 and weights normal / 15, as in those suites."""
    layer, _ = normal_case(shape, scheme, 1)
    layer.w13_scale.mul_(shape.hidden**0.5 / 15)
    layer.w2_scale.mul_(shape.inner**0.5 / 15)
    for tokens in sizes:
        batch = normal_batch(shape, tokens, dtype, seeded(tokens))
        batch.x.div_(10)
        yield tokens, call(layer, batch), reference_moe(layer, batch)


@pytest.mark.parametrize(
    ("inner", "hidden"), [(128, 128), (128, 7168), (1024, 512), (4608, 128), (4608, 7168)]
)
@pytest.mark.parametrize(
    ("experts", "top_k"), [(e, k) for e in (2, 8, 16) for k in (1, 2, 6) if k <= e]
)
def test_vllm_block(experts, top_k, inner, hidden):
    shape = Shape(experts, top_k, hidden, inner)
    for tokens, actual, expected in results(shape, "block", [1, 83, 128, 2048, 8192]):
        tolerance = 0.039 if tokens == 8192 else 0.035
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("top_k", [2, 6])
@pytest.mark.parametrize("hidden", [256, 4096])
@pytest.mark.parametrize("inner", [128, 1024])
def test_vllm_channel_by_token(inner, hidden, top_k, dtype):
    shape = Shape(8, top_k, hidden, inner)
    for tokens, actual, expected in results(shape, "channel", [1, 33], dtype):
        assert mean_relative_error(actual, expected) < 0.05, tokens


@pytest.mark.parametrize("block", list(itertools.product([64, 128], repeat=2)), ids=str)
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (24, 6)])
@pytest.mark.parametrize(("inner", "hidden"), [(128, 256), (128, 5120), (1024, 4096), (2048, 5120)])
def test_sglang_block(inner, hidden, experts, top_k, block):
    shape = Shape(experts, top_k, hidden, inner, block)
    for tokens, actual, expected in results(shape, "block", [1, 33, 64, 222]):
        assert mean_relative_error(actual, expected) < 0.02, tokens
