"""Every plan against the reference, over formats, shapes and activations."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F

from sm12x_plugin.core.formats import BLOCK_SIZES, FP8_BLOCKS, FP8_CHANNEL
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import ACTIVATIONS, Activation, MoeSpec
from sm12x_plugin.runtime.dtypes import FP8
from tests.conftest import ON_GPU
from tests.layers import (
    DEVICE,
    FP8_FORMATS,
    HAS_DOT_SCALED,
    assert_every_plan_matches,
    assert_rows_match,
    call,
    exact_case,
    mean_relative_error,
    normal_case,
    one_plan_of_each_path,
    plans_of,
    run_every_plan,
    run_poisoned,
)
from tests.support.tiers import tiered


@pytest.mark.parametrize("seed", tiered(range(32), always=range(3)))
def test_random_layers_match_the_reference(seed):
    rng = random.Random(seed)
    format, experts = FP8_FORMATS[seed % len(FP8_FORMATS)], rng.randint(1, 9)
    shape = MoeSpec(
        experts,
        top_k=rng.randint(1, min(experts, 5)),
        hidden=rng.choice([rng.randint(16, 300), 128, 256]),
        inner=rng.choice([rng.randint(16, 150), 64, 128]),
        format=FP8_BLOCKS[rng.choice(BLOCK_SIZES), rng.choice(BLOCK_SIZES)],
        global_experts=rng.choice([None, None, experts + 3]),
    )
    activation = rng.choice([*map(Activation, ACTIVATIONS), Activation("silu", 3.0, 1.702, 1.0)])
    dtype = rng.choice([torch.bfloat16, torch.float16])
    layer, batch = exact_case(shape, format, rng.randint(2, 4), dtype, seed, activation=activation)
    batch.topk_ids[0, rng.randrange(shape.top_k)] = -1
    batch.topk_ids[1, 0] = (shape.global_experts or experts) - 1
    batch = batch._replace(topk_ids=batch.topk_ids.to(rng.choice([torch.int32, torch.int64])))

    assert assert_every_plan_matches(layer, batch)[1].any()


@pytest.mark.parametrize(("side", "inner"), [(64, 192), (32, 96)])
def test_w2_may_have_blocks_of_its_own(side, inner):
    shape = MoeSpec(3, 2, 256, inner, FP8_BLOCKS[side, 128], down_block=(128, side))
    layer, batch = exact_case(shape, "block", 3)
    assert layer.w13_scale.shape == (3, 6, 2) and layer.w2_scale.shape == (3, 2, 3)
    assert assert_every_plan_matches(layer, batch).any()


@pytest.mark.parametrize("dtype", tiered([torch.bfloat16, torch.float16], [torch.bfloat16]))
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_normal_values_match_the_reference(format, dtype):
    layer, batch = normal_case(MoeSpec(4, 2, 384, 128), format, 3, dtype)
    expected = reference_moe(layer, batch)
    # A GPU sums in another order, which tips some FP8 values of h: SGLang's bound allows for it.
    bound = 0.02 if ON_GPU else 0.002
    for name, actual in run_every_plan(layer, batch).items():
        assert mean_relative_error(actual, expected) < bound, name


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_the_reference_is_the_unquantized_layer_up_to_fp8_noise(format):
    layer, (x, weights, ids) = normal_case(MoeSpec(4, 2, 256, 128), format, 8)

    def dequantized(weight, scale):
        if format == "block":
            return weight.double() * torch.kron(scale, scale.new_ones(128, 128))
        return weight.double() * scale

    expected = torch.zeros_like(x, dtype=torch.float64)
    for token in range(len(x)):
        for weight, e in zip(weights[token], ids[token], strict=True):
            gate, up = (dequantized(layer.w13[e], layer.w13_scale[e]) @ x[token].double()).chunk(2)
            down = dequantized(layer.w2[e], layer.w2_scale[e])
            expected[token] += weight * (down @ (F.silu(gate) * up))

    # Gate, up and h each carry the 2.7% error of an e4m3 rounding.
    assert mean_relative_error(reference_moe(layer, Batch(x, weights, ids)), expected) < 0.06


@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (129, 1), (160, 6), (288, 9), (512, 10), (20, 17)]
)
def test_odd_counts(experts, top_k):
    layer, batch = exact_case(MoeSpec(experts, top_k, 64, 16), "block", 2)
    batch.topk_ids[0, 0] = experts - 1
    expected = reference_moe(layer, batch)
    for plan in one_plan_of_each_path(layer, batch):
        assert_rows_match(run_poisoned(layer, batch, plan), expected, plan)


@pytest.mark.parametrize("format", tiered(["block", "channel"], always=["block"]))
@pytest.mark.parametrize(("hidden", "inner"), [(2304, 8), (24, 1100), (1, 1)])
def test_rows_of_many_steps_or_less_than_one(format, hidden, inner):
    assert_every_plan_matches(*exact_case(MoeSpec(2, 1, hidden, inner), format, 1))


@pytest.mark.parametrize("tokens", [1, 2, 17, 65, 300])
def test_the_public_call_at_each_batch_size(tokens):
    layer, batch = exact_case(MoeSpec(4, 2, 128, 64), "channel", tokens)
    assert_rows_match(call(layer, batch), reference_moe(layer, batch))


@pytest.mark.skipif(not HAS_DOT_SCALED, reason="this interpreter has no dot_scaled")
@pytest.mark.parametrize("format", ["block", "channel"])
def test_the_block_scaled_mma_matches_the_reference(format):
    layer, batch = exact_case(MoeSpec(4, 2, 256, 64), format, 2)
    expected = reference_moe(layer, batch)
    for plan in plans_of(layer, batch):
        actual = run_poisoned(layer, batch, plan._replace(block_scaled_mma=True))
        assert_rows_match(actual, expected, plan)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (Activation(), lambda g, u: F.silu(g) * u),
        (Activation("gelu"), lambda g, u: F.gelu(g) * u),
        (Activation("gelu_tanh"), lambda g, u: F.gelu(g, approximate="tanh") * u),
        (Activation(limit=10.0), lambda g, u: F.silu(g.clamp(max=10)) * u.clamp(-10, 10)),
        (
            Activation("silu", 7.0, 1.702, 1.0),
            lambda g, u: F.silu(1.702 * g.clamp(max=7)) / 1.702 * (u.clamp(-7, 7) + 1),
        ),
    ],
    ids=["silu", "gelu", "gelu_tanh", "limit", "alpha-beta"],
)
def test_activation_formula(activation, formula):
    """With H = I = 1 and a scale for each token, h passes through FP8 unchanged."""
    gates = [-30.0, -12.0, -3.5, -1.0, 0.5, 2.0, 12.0, 30.0]
    if activation.name != "silu":
        gates = gates[2:]  # Further down, float32 GELU is rounding noise.
    pairs = torch.tensor([(g, u) for g in gates for u in (-30.0, 0.5, 30.0)], device=DEVICE)
    count = len(pairs)
    ones = torch.ones(count, 2, 1, device=DEVICE)
    weights = ones.to(FP8), ones[:, :1].to(FP8), pairs, ones[:, 0, 0].clone()
    layer = MoeWeights(*weights, FP8_CHANNEL, activation=activation)
    ids = torch.arange(count, dtype=torch.int32, device=DEVICE)[:, None]
    batch = Batch(ones[:, 0].bfloat16(), ones[:, 0].contiguous(), ids)

    expected = formula(*pairs.double().unbind(1))[:, None]
    outputs = [run_poisoned(layer, batch, plan) for plan in one_plan_of_each_path(layer, batch)]
    for actual in [*outputs, call(layer, batch), reference_moe(layer, batch)]:
        # Three roundings to bfloat16. Below 1e-12, the floor on a dynamic scale takes over.
        torch.testing.assert_close(actual.double(), expected, rtol=3 * 2**-8, atol=1e-12)


def test_without_router_weights_every_route_counts_once():
    layer, batch = exact_case(MoeSpec(4, 2, 128, 32), "block", 2)
    expected = reference_moe(layer, batch._replace(topk_weights=torch.ones_like(batch[1])))
    for name, actual in run_every_plan(layer, batch._replace(topk_weights=None)).items():
        assert_rows_match(actual, expected, name)


@pytest.mark.parametrize(("inner", "block"), [(320, 64), (192, 64), (160, 32), (80, 32)])
def test_shards_that_split_a_scale_block_sum_to_the_whole(inner, block):
    """As an engine does, refine the 128 x 128 scales, and pad a shard to whole finer blocks."""
    total = {320: 640, 192: 384, 160: 640, 80: 640}[inner]
    whole, batch = exact_case(MoeSpec(2, 1, 128, total), "block", 1)

    def refined(scale):
        return scale.repeat_interleave(128 // block, 1).repeat_interleave(128 // block, 2)

    whole = dataclasses.replace(
        whole,
        w13_scale=refined(whole.w13_scale),
        w2_scale=refined(whole.w2_scale),
        format=FP8_BLOCKS[block, block],
    )
    columns = torch.arange(total, device=DEVICE)
    summed = torch.zeros_like(batch.x, dtype=torch.float32)
    for start in range(0, total, inner):
        blocks = torch.arange(start // block, -(-(start + inner) // block), device=DEVICE)
        held = columns.view(-1, block)[blocks].flatten()
        owned = (held >= start) & (held < start + inner)
        shard = dataclasses.replace(
            whole,
            w13=whole.w13.float()[:, torch.cat([held, held + total])].to(FP8),
            w2=(whole.w2.float()[:, :, held] * owned).to(FP8),
            w13_scale=whole.w13_scale[:, torch.cat([blocks, blocks + total // block])],
            w2_scale=whole.w2_scale[:, :, blocks],
        )
        summed += call(shard, batch)
    assert_rows_match(summed.to(batch.x.dtype), reference_moe(whole, batch))
