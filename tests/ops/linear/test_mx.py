"""MXFP8 layers, in bfloat16 on the plain MMA and on the block-scaled one."""

import pytest
import torch
import torch.nn.functional as F

from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.core.formats import MXFP8, MXFP8_BLOCKS
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.linear.op import LinearOp
from sm12x_plugin.ops.linear.plan import Plan
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.dtypes import FP8, from_swizzled
from tests.layers import DEVICE, assert_rows_match, has_scaled_mma, mean_relative_error
from tests.support.linears import (
    every_plan,
    exact_call,
    linear,
    normal_call,
    run_poisoned,
    swizzled,
)

BF16 = torch.bfloat16
SPLITS = [
    Plan(16, 64, 128, 4, 3, parts=3),
    Plan(4, 16, 128, 4, 3, lanes=4),
    Plan(64, 64, 256, 4, 2, band=2),
]


def on_each_mma(plans, format=MXFP8):
    scaled = [plan._replace(block_scaled_mma=True) for plan in plans if has_scaled_mma(format)]
    return list(dict.fromkeys([*(plan.fallback() for plan in plans), *scaled]))


def test_the_reference_is_the_plain_product():
    x = torch.tensor([[[1.0] * 32 + [3.0] * 32]], dtype=BF16)
    scale = torch.tensor([[[127, 126], [129, 0]]], dtype=torch.uint8)
    call = LinearArgs(x, torch.ones(1, 2, 64).to(FP8), scale, MXFP8)
    assert reference_linear(call, BF16).flatten().tolist() == [80, 128]


@pytest.mark.parametrize(
    ("n", "k", "groups"),
    [
        (72, 384, 1),
        (33, 288, 1),
        (1, 32, 1),
        pytest.param(24, 2688, 1, marks=pytest.mark.exhaustive),
        (40, 160, 3),
    ],
)
def test_every_plan(n, k, groups):
    call = exact_call(shape := LinearSpec(n, k, MXFP8, groups), 3)
    expected = reference_linear(call, BF16)
    for plan in on_each_mma(every_plan(shape)):
        assert_rows_match(run_poisoned(call, plan), expected, plan)


@pytest.mark.parametrize("k", [640, 288])
@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP8], ids=str)
def test_the_public_call(k, dtype):
    call = normal_call(LinearSpec(96, k, MXFP8), 7, dtype)
    actual = linear(call)
    assert mean_relative_error(actual, reference_linear(call, actual.dtype)) < 0.001


@pytest.mark.parametrize("k", [512, 576])
def test_flashinfers_swizzled_scales_are_read_in_place(k):
    call = exact_call(LinearSpec(168, k, MXFP8), 3)
    theirs = call._replace(weight_scale=from_swizzled(swizzled(call.weight_scale[0]), 168)[None])
    expected = reference_linear(call, BF16)
    assert torch.equal(reference_linear(theirs, BF16), expected)
    for plan in on_each_mma(SPLITS):
        assert_rows_match(run_poisoned(theirs, plan), expected, plan)
    assert self_check(LinearOp(theirs, BF16), DEVICE, SPLITS[:1]).passed


def test_blocks_of_32_rows_may_keep_their_scales_in_float32():
    call = exact_call(LinearSpec(96, 288, MXFP8_BLOCKS), 3)
    assert call.weight_scale.dtype == torch.float32
    as_bytes = call.weight_scale.to(torch.float8_e8m0fnu).view(torch.uint8)
    by_row = call._replace(weight_scale=as_bytes.repeat_interleave(32, 1), format=MXFP8)
    for plan in on_each_mma([*SPLITS, Plan(16, 32, 128, 4, 3)]):
        assert_rows_match(run_poisoned(call, plan), reference_linear(by_row, BF16), plan)


def test_quantized_inputs_with_scales_in_any_layout_give_equal_output():
    call = exact_call(LinearSpec(40, 384, MXFP8, groups=2), 5, FP8)
    expected = linear(call)
    assert_rows_match(expected, reference_linear(call, BF16))
    unaligned = F.pad(call.x_scale, (1, 0), value=255)[..., 1:].view(torch.float8_e8m0fnu)
    transposed = call.weight_scale.mT.contiguous().mT
    assert torch.equal(linear(call._replace(x_scale=unaligned, weight_scale=transposed)), expected)
    by_column = call.x_scale.view(torch.int32).permute(1, 2, 0).contiguous().permute(2, 0, 1)
    for plan in on_each_mma(SPLITS):
        assert_rows_match(run_poisoned(call._replace(x_scale=by_column), plan), expected, plan)


@pytest.mark.parametrize("plan", on_each_mma(SPLITS), ids=str)
def test_zeros_give_no_nan_and_a_nan_stays_in_its_row(plan):
    call = exact_call(LinearSpec(64, 384, MXFP8), 4)
    call.x[0], call.x[1, :, 32:64] = 0, 0
    clean = run_poisoned(call, plan)
    assert not clean[0].any() and clean.isfinite().all()
    call.x[2, 0, 200] = torch.nan
    spoilt = run_poisoned(call, plan)
    assert spoilt[2].isnan().all() and torch.equal(spoilt[[0, 1, 3]], clean[[0, 1, 3]])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: {"weight_scale": c.weight_scale[0].float()}, "weight_scale has dtype"),
        (lambda c: {"weight_scale": c.weight_scale[0, :1]}, r"expected \[32, 4\]"),
        (lambda c: {"weight_scale": c.weight_scale[0].view(torch.int32)}, "weight_scale has dtype"),
        (lambda c: {"x_scale": c.x_scale[:, 0].float()}, "x_scale has dtype torch.float32"),
        (lambda c: {"weight": c.weight[0, :, :120]}, "120 columns; expected a multiple of 32"),
        (lambda c: {"block_shape": (1, 16)}, r"block_shape is \(1, 16\).* or \(1, 32\)"),
    ],
)
def test_a_wrong_argument_is_named(spoil, message):
    call = exact_call(LinearSpec(32, 128, MXFP8), 2, FP8)
    with pytest.raises((TypeError, ValueError), match=message):
        linear(call, **spoil(call))
