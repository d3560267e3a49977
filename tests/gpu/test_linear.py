"""The linear op at full size, and its promises to a server."""

import functools
import itertools

import pytest
import torch

from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.dtypes import FP8
from tests.layers import DEVICE, assert_rows_match, mean_relative_error
from tests.support.linears import exact_call, linear, normal_call
from tests.support.models import LINEARS, PACKED_LINEARS
from tests.support.plans import plan_for

BF16 = torch.bfloat16
SIZES = (1, 2, 15, 16, 17, 33, 128, 129, 255, 257, 513, 4097)


@pytest.mark.parametrize(
    ("n", "k"),
    list(itertools.product([128, 512, 576, 7168, 13824], [256, 3884, 4096, 13824, 16384])),
)
def test_vllms_dense_block_grid(n, k):
    """As in that suite, the input is already quantized."""
    call = normal_call(LinearSpec(n, k), 4096, FP8)
    expected = reference_linear(call, BF16)
    for tokens in (1, 7, 8, 83, 4096):
        assert mean_relative_error(linear(call.first_tokens(tokens)), expected[:tokens]) < 0.001


@pytest.mark.parametrize("layer", LINEARS | PACKED_LINEARS)
def test_every_batch_size_is_right_and_compiles_nothing_after_the_first(layer, compiled):
    call = exact_call(
        (LINEARS | PACKED_LINEARS)[layer], max(SIZES), torch.float16, bias=torch.empty(())
    )
    linear(call.first_tokens(3))
    assert compiled
    compiled.clear()
    expected = functools.cache(functools.partial(reference_linear, call, torch.float16))
    for tokens in SIZES:
        is_scaled = plan_for(call.spec, tokens, device_of(DEVICE)).block_scaled_mma
        out = linear(call._replace(x=call.x[-tokens:].clone()))
        assert_rows_match(out, expected(is_scaled)[-tokens:], tokens)
    assert compiled == []


@pytest.mark.parametrize("tokens", [1, 16, 128, 1024])
def test_a_graph_of_layers_back_to_back_replays_bit_for_bit(tokens):
    """In a graph the launches overlap most, and each layer reuses the last one's scratch."""
    down, up = normal_call(LinearSpec(512, 7168), tokens), normal_call(LinearSpec(7168, 512), 1)

    def stack(between):
        x = down.x
        for layer in (down, up) * 3:
            x = linear(layer._replace(x=x))
            between()
        return x

    stack(lambda: None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A wait for the GPU would raise here.
        out = stack(lambda: None)
    for seed in (1, 2):
        down.x.copy_(normal_call(down.spec, tokens, seed=seed).x)
        expected = stack(torch.cuda.synchronize)
        assert expected.any()
        for _ in range(25):
            graph.replay()
            assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("shape", "tokens"), [(LinearSpec(7168, 7168), 310_000), (LinearSpec(310_000, 7168), 2)]
)
def test_offsets_past_2_to_the_31(shape, tokens):
    few = exact_call(shape, 2)
    x = few.x.new_zeros(tokens, 1, shape.k)
    x[-2:] = few.x
    assert_rows_match(linear(few._replace(x=x))[-2:], reference_linear(few, BF16))
