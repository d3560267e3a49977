"""Scale layouts and types, and zeros."""

import dataclasses

import pytest
import torch

from sm12x_plugin.core.formats import FP8_BLOCKS, FP8_CHANNEL, FP8_STATIC, FP8_TENSOR
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.dtypes import FP8
from tests.layers import (
    DEVICE,
    FP8_FORMATS,
    assert_every_plan_matches,
    assert_rows_match,
    call,
    exact_case,
    normal_case,
    one_plan_of_each_path,
    run_every_plan,
    run_poisoned,
    seeded,
)

SHAPE = MoeSpec(4, 2, 256, 32)


@pytest.mark.parametrize("format", ["block", "channel", "tensor"])
def test_equal_scales_of_every_type_give_equal_output(format):
    layer, batch = exact_case(MoeSpec(2, 2, 256, 32), format, 1)
    exponents = [
        torch.randint(120, 128, s.shape, generator=seeded(), device=DEVICE, dtype=torch.uint8)
        for s in (layer.w13_scale, layer.w2_scale)
    ]

    def outputs(convert):
        w13_scale, w2_scale = map(convert, exponents)
        return run_every_plan(
            dataclasses.replace(layer, w13_scale=w13_scale, w2_scale=w2_scale), batch
        )

    expected = outputs(lambda byte: (2.0 ** (byte.double() - 127)).float())
    for convert in (lambda byte: byte, lambda byte: byte.view(torch.float8_e8m0fnu)):
        for name, actual in outputs(convert).items():
            assert actual.any() and torch.equal(actual, expected[name]), name


def single_value_layer(w2_scale, block, dtype):
    """gate = 32 and up = 14, so h = 448, whose scale is 1. The output is 448 * w2_scale."""
    w13 = torch.tensor([[[32.0], [14.0]]], device=DEVICE).to(FP8)
    one = torch.ones(1, 1, device=DEVICE)
    shape = (1, 1, 1) if block else (1,)
    layer = MoeWeights(
        w13,
        one[None].to(FP8),
        one.view(shape),
        w2_scale.view(shape),
        format=FP8_BLOCKS[block] if block else FP8_CHANNEL,
    )
    return layer, Batch(one.to(dtype), one, torch.zeros(1, 1, dtype=torch.int32, device=DEVICE))


@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize("byte", [0, 1, 127])
def test_the_value_of_a_ue8m0_byte(byte, block):
    value = 2.0 ** (byte - 127)
    for scale in (torch.tensor(byte, dtype=torch.uint8), torch.tensor(value)):
        case = single_value_layer(scale.to(DEVICE), block, torch.bfloat16)
        for name, out in run_every_plan(*case).items():
            assert out.item() == 448 * value, name


@pytest.mark.parametrize("block", [None, (128, 128)])
def test_a_float32_scale_is_not_rounded(block):
    case = single_value_layer(torch.tensor(0.0123, device=DEVICE), block, torch.float16)
    for name, out in run_every_plan(*case).items():
        assert out.item() == torch.tensor(448 * 0.0123).half().item(), name


def test_channel_scales_with_or_without_the_last_axis():
    layer, batch = exact_case(SHAPE, "channel", 3)
    flat = call(layer, batch, w13_scale=layer.w13_scale[..., 0], w2_scale=layer.w2_scale[..., 0])
    assert torch.equal(flat, call(layer, batch))


def test_transposed_block_scales():
    layer, batch = exact_case(SHAPE._replace(inner=64, format=FP8_BLOCKS[32, 64]), "block", 2)
    transposed = dataclasses.replace(layer, w13_scale=layer.w13_scale.mT.contiguous().mT)
    assert_every_plan_matches(transposed, batch)


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        ("tensor", {"format": FP8_CHANNEL}),
        ("channel", {"format": FP8_TENSOR}),
        ("static", {"a1_scale": None}),
        ("static", {"a2_scale": None, "format": FP8_STATIC._replace(activations="token")}),
    ],
)
def test_weight_and_activation_formats_are_independent(format, changes):
    assert_every_plan_matches(*exact_case(SHAPE, format, 2, **changes))


def test_a_static_scale_saturates():
    layer, batch = exact_case(SHAPE, "static", 2)
    loud, largest = batch.x.sign() * 1024, batch.x.sign() * 448 * layer.a1_scale
    expected = reference_moe(layer, batch._replace(x=largest))
    assert_rows_match(call(layer, batch._replace(x=loud)), expected)


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_zeros_give_no_nan(format):
    layer, batch = exact_case(
        SHAPE,
        format,
        3,
    )
    layer = dataclasses.replace(layer, w13=layer.w13.contiguous())
    batch.topk_ids.copy_(torch.tensor([[0, 1], [0, 1], [2, 3]]))
    batch.x[0] = 0
    batch.x[1, :128] = 0
    layer.w13.view(torch.uint8)[2] = 0
    layer.w13_scale[2] = 0
    expected = assert_every_plan_matches(layer, batch)
    assert expected.any(dim=1).tolist() == [False, True, True]
    assert not call(layer, batch._replace(x=torch.zeros_like(batch.x))).any()


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_a_token_that_is_not_finite_has_no_part_in_the_batchs_scale(poison):
    layer, batch = normal_case(MoeSpec(4, 2, 128, 32), "tensor", 3)
    without = batch._replace(
        topk_ids=batch.topk_ids.index_fill(0, batch.topk_ids.new_ones(1).long(), -1)
    )
    batch.x[1] *= 1000
    batch.x[1, 5] = poison
    for plan in one_plan_of_each_path(layer, batch):
        out = run_poisoned(layer, batch, plan)
        assert out[1].isnan().all()
        assert torch.equal(out[::2], run_poisoned(layer, without, plan)[::2])
    assert reference_moe(layer, batch).isnan().any(1).tolist() == [False, True, False]
