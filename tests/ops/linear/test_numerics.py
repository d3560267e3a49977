import itertools

import pytest
import torch

from sm12x_plugin.core.formats import BLOCK_SIZES, FP8_BLOCK, FP8_BLOCKS
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.linear.plan import Plan
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.dtypes import FP8
from tests.layers import DEVICE, assert_rows_match, mean_relative_error, seeded
from tests.support.linears import (
    as_deep_gemm_packs,
    every_plan,
    exact_call,
    linear,
    normal_call,
    run_poisoned,
)
from tests.support.tiers import tiered

BF16 = torch.bfloat16
# K split between programs with a ragged last part, inside them, and not at all.
SPLITS = [
    Plan(16, 64, 128, 4, 3, parts=3),
    Plan(4, 16, 128, 4, 3, lanes=4),
    Plan(64, 64, 128, 4, 3, band=2),
]


def test_the_reference_is_the_plain_product():
    x = torch.tensor([[[1.0] * 32 + [2.0] * 8]], dtype=BF16)
    weight = torch.ones(1, 33, 40).to(FP8)
    scale = torch.tensor([[[1.0, 0.5], [4.0, 0.0]]])
    call = LinearArgs(
        x, weight, scale, FP8_BLOCKS[32, 32], None, torch.full((1, 33), 2.0), torch.tensor([[0.5]])
    )
    assert reference_linear(call, BF16).flatten().tolist() == [21.0] * 32 + [65.0]


@pytest.mark.parametrize(
    "shape",
    [
        LinearSpec(72, 384),
        LinearSpec(129, 200),
        LinearSpec(1, 1),
        LinearSpec(24, 2700),
        LinearSpec(40, 130, groups=3),
    ],
    ids=str,
)
def test_every_plan(shape):
    call = exact_call(shape, 3)
    expected = reference_linear(call, BF16)
    for plan in every_plan(shape):
        assert_rows_match(run_poisoned(call, plan), expected, plan)


@pytest.mark.parametrize("k", tiered([128, 512, 896, 2700], always=[128, 896]))
def test_deep_gemms_packed_scales_are_read_in_place(k):
    shape = LinearSpec(256, k)
    call = exact_call(shape, 3, weight_scale=torch.empty(1, 2, -(-k // 128), dtype=torch.uint8))
    packed = call._replace(weight_scale=as_deep_gemm_packs(call.weight_scale[0])[None, ::128])
    expected = reference_linear(call, BF16)
    for plan in every_plan(shape):
        assert_rows_match(run_poisoned(packed, plan), expected, plan)


@pytest.mark.parametrize("block", list(itertools.product(BLOCK_SIZES, repeat=2)), ids=str)
def test_every_block_shape(block):
    call = exact_call(LinearSpec(136, 300, FP8_BLOCKS[block]), 5)
    for plan in SPLITS:
        assert_rows_match(run_poisoned(call, plan), reference_linear(call, BF16), plan)


@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [(1, 128, 3884), (7, 576, 256), (8, 40, 4096), (83, 128, 500), (130, 200, 256)],
)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP8], ids=str)
def test_the_engines_dense_grid_shrunk(tokens, n, k, dtype):
    call = normal_call(LinearSpec(n, k), tokens, dtype)
    actual = linear(call)
    assert actual.dtype == (BF16 if dtype == FP8 else dtype)
    assert mean_relative_error(actual, reference_linear(call, actual.dtype)) < 0.001


@pytest.mark.parametrize("plan", SPLITS, ids=str)
@pytest.mark.parametrize("factor_dtype", [torch.float32, BF16], ids=str)
def test_row_scale_equals_a_separate_multiply_bit_for_bit(plan, factor_dtype):
    call = normal_call(LinearSpec(70, 520, groups=2), 5)
    call = call._replace(bias=torch.randn(2, 70, generator=seeded(), device=DEVICE))
    factor = torch.randn(5, 2, generator=seeded(1), device=DEVICE).to(factor_dtype)
    plain = run_poisoned(call, plan)
    assert_rows_match(plain, reference_linear(call, BF16))
    scaled = run_poisoned(call._replace(row_scale=factor), plan)
    assert torch.equal(scaled, (plain * factor[..., None]).to(BF16))


def test_each_group_is_a_linear_layer_of_its_own():
    call = exact_call(LinearSpec(64, 256, groups=3), 4, FP8)
    together = linear(call)
    for g in range(3):
        one = LinearArgs(call.x[:, [g]], call.weight[[g]], call.weight_scale[[g]], call.format)
        assert_rows_match(together[:, [g]], linear(one._replace(x_scale=call.x_scale[:, [g]])))


@pytest.mark.parametrize("byte", [0, 1, 120, 127])
def test_equal_scales_in_any_type_give_equal_output(byte):
    call = exact_call(LinearSpec(32, 256), 2, FP8)
    bytes_ = [
        torch.full(scale.shape, value, dtype=torch.uint8, device=DEVICE)
        for scale, value in ((call.weight_scale, byte), (call.x_scale, 240 - byte))
    ]
    as_e8m0 = [scale.view(torch.float8_e8m0fnu) for scale in bytes_]
    first, *others = (
        linear(call._replace(weight_scale=weights, x_scale=inputs))
        for weights, inputs in (bytes_, as_e8m0, [scale.float() for scale in as_e8m0])
    )
    assert first.any() and all(torch.equal(first, other) for other in others)


def test_a_float32_scale_is_never_rounded():
    x, weight = (torch.ones(1, 1, 1, device=DEVICE).to(FP8) for _ in range(2))
    call = LinearArgs(x, weight, torch.full_like(x, 0.0123, dtype=torch.float32), FP8_BLOCK)
    out = torch.empty(1, 1, dtype=torch.float16, device=DEVICE)
    linear(call._replace(x_scale=torch.ones(1, 1, 1, device=DEVICE)), out=out)
    assert out.item() == torch.tensor(0.0123, dtype=torch.float16).item()


@pytest.mark.parametrize("plan", SPLITS, ids=str)
def test_zeros_give_no_nan_and_a_nan_stays_in_its_row(plan):
    call = exact_call(LinearSpec(64, 384), 4)
    call.x[0], call.x[1, :, 128:256], call.weight_scale[..., 0] = 0, 0, 0
    clean = run_poisoned(call, plan)
    assert not clean[0].any() and clean.isfinite().all()
    call.x[2, 0, 200] = torch.nan
    spoilt = run_poisoned(call, plan)
    assert spoilt[2].isnan().all() and torch.equal(spoilt[[0, 1, 3]], clean[[0, 1, 3]])


def test_a_split_sum_repeats_bit_for_bit():
    call = normal_call(LinearSpec(64, 1100), 16)
    first = run_poisoned(call, SPLITS[0])
    assert all(torch.equal(run_poisoned(call, SPLITS[0]), first) for _ in range(10))
