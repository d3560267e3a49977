"""The grids and tolerances with which the engines accept an FP8 MoE kernel."""

import itertools

import pytest
import torch

from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.dtypes import FP8_MAX
from tests.layers import DEVICE, call, mean_relative_error, normal_case, seeded


def normal_weights(layer):
    """vLLM's: normal / 15."""
    for weight, scale in ((layer.w13, layer.w13_scale), (layer.w2, layer.w2_scale)):
        scale.fill_(1 / 15 / weight[0].float().std())


def uniform_weights(layer):
    """SGLang's: uniform over e4m3's range, with scales uniform up to 0.01."""
    generator = seeded()
    for weight, scale in ((layer.w13, layer.w13_scale), (layer.w2, layer.w2_scale)):
        for expert in weight:
            values = torch.empty_like(expert, dtype=torch.float32)
            expert.copy_(values.uniform_(-FP8_MAX, FP8_MAX, generator=generator))
        scale.uniform_(0, 0.01, generator=generator)


def results(shape, format, fill_weights, sizes, dtype=torch.bfloat16):
    """Both suites take normal / 10 as input, and do not renormalize the top-k weights."""
    layer, _ = normal_case(shape, format, 1)
    fill_weights(layer)
    for tokens in sizes:
        options = dict(generator=seeded(tokens), device=DEVICE)
        x = torch.randn(tokens, shape.hidden, dtype=dtype, **options) / 10
        routing = torch.randn(tokens, shape.experts, **options).softmax(1).topk(shape.top_k)
        batch = Batch(x, *routing)
        yield tokens, call(layer, batch), reference_moe(layer, batch)


@pytest.mark.parametrize(
    ("inner", "hidden"),
    [(128, 128), (128, 7168), (512, 512), (1024, 7168), (4608, 128), (4608, 512), (4608, 7168)],
)
@pytest.mark.parametrize(
    ("experts", "top_k"), [(e, k) for e in (2, 8, 16) for k in (1, 2, 6) if k <= e]
)
def test_vllm_block(experts, top_k, inner, hidden):
    shape = MoeSpec(experts, top_k, hidden, inner)
    for tokens, actual, expected in results(
        shape, "block", normal_weights, [1, 83, 128, 2048, 8192]
    ):
        tolerance = 0.039 if tokens == 8192 else 0.035
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("top_k", [2, 6])
@pytest.mark.parametrize("hidden", [256, 4096])
@pytest.mark.parametrize("inner", [128, 1024])
def test_vllm_channel_by_token(inner, hidden, top_k, dtype):
    shape = MoeSpec(8, top_k, hidden, inner)
    for tokens, actual, expected in results(shape, "channel", normal_weights, [1, 33], dtype):
        assert mean_relative_error(actual, expected) < 0.05, tokens


@pytest.mark.parametrize("block", list(itertools.product([64, 128], repeat=2)), ids=str)
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (24, 6)])
@pytest.mark.parametrize(("inner", "hidden"), [(128, 256), (128, 5120), (1024, 4096), (2048, 5120)])
def test_sglang_block(inner, hidden, experts, top_k, block):
    shape = MoeSpec(experts, top_k, hidden, inner, FP8_BLOCKS[block])
    for tokens, actual, expected in results(shape, "block", uniform_weights, [1, 33, 64, 222]):
        assert mean_relative_error(actual, expected) < 0.02, tokens
