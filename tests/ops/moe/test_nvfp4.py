"""NVFP4 experts, with 16-bit activations and on the FP4 MMA."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.core.formats import FP8_BLOCK, NVFP4
from sm12x_plugin.ops.moe import scratch
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.op import MoeOp
from sm12x_plugin.ops.moe.plan import schedule
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.runtime.device import describe
from sm12x_plugin.runtime.dtypes import FP8, from_swizzled
from sm12x_plugin.runtime.schedules import plan_at
from tests.layers import (
    DEVICE,
    HAS_FP4_MMA,
    arguments,
    assert_every_plan_matches,
    assert_rows_match,
    call,
    exact_case,
    mean_relative_error,
    normal_case,
    plans_of,
    run_poisoned,
)
from tests.ops.moe.test_mx import E2M1
from tests.support.linears import swizzled
from tests.support.models import NVFP4_EXPERTS
from tests.support.tiers import tiered

SHAPE = MoeSpec(4, 2, 128, 64)
ODD_COUNTS = (129, 1, 64, 32), (160, 6, 64, 32), (288, 9, 64, 32), (512, 10, 64, 32)
SM_120 = describe((12, 0), 188, "3.8")


def plan_of_each_kind(layer, batch):
    """Decode, prefill with 16-bit activations, and prefill on the FP4 MMA."""
    plans = plans_of(layer, batch)[::-1]
    return list({(plan.decode, plan.block_scaled_mma): plan for plan in plans}.values())


def assert_each_kind_matches(layer, batch):
    for plan in plan_of_each_kind(layer, batch):
        expected = reference_moe(layer, batch, plan)
        assert expected.any()
        assert_rows_match(run_poisoned(layer, batch, plan), expected, plan)


def written_out(layer, batch, limit=torch.inf):
    def dequantized(weight, scale):
        codes = torch.stack([weight % 16, weight // 16], -1).flatten(1).long()
        values = torch.tensor(E2M1, device=DEVICE, dtype=torch.float64)[codes]
        return values * scale.double().repeat_interleave(16, 1)

    out = torch.zeros_like(batch.x, dtype=torch.float64)
    for token, ids in enumerate(batch.topk_ids):
        for weight, e in zip(batch.topk_weights[token], ids, strict=True):
            both = dequantized(layer.w13[e], layer.w13_scale[e]) @ batch.x[token].double()
            gate, up = both.view(2, -1) * layer.w13_global_scale[e].view(-1, 1)
            h = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
            w2 = dequantized(layer.w2[e], layer.w2_scale[e]) * layer.w2_global_scale[e]
            out[token] += weight * (w2 @ h)
    return out


def test_the_call_beside_the_layer_written_out():
    layer, batch = normal_case(SHAPE, "nvfp4", 3)
    layer.w13_global_scale.mul_(torch.tensor([[12, 9], [20, 3], [7, 15], [11, 5]], device=DEVICE))
    layer.w2_global_scale.mul_(torch.arange(1, 5, device=DEVICE))
    assert mean_relative_error(call(layer, batch), written_out(layer, batch)) < 0.005
    clamped = call(layer, batch, swiglu_limit=10.0)
    assert mean_relative_error(clamped, written_out(layer, batch, 10)) < 0.005
    assert mean_relative_error(clamped, written_out(layer, batch)) > 0.1
    shared = dataclasses.replace(layer, w13_global_scale=layer.w13_global_scale[:, 1])
    assert mean_relative_error(call(shared, batch), written_out(shared, batch)) < 0.005


@pytest.mark.skipif(not HAS_FP4_MMA, reason="it needs the FP4 MMA, or an interpreter of it")
def test_what_four_bit_activations_cost():
    """docs/api.md states it."""
    layer, batch = normal_case(MoeSpec(4, 2, 512, 256), "nvfp4", 8)
    plan = next(plan for plan in plans_of(layer, batch) if plan.block_scaled_mma)
    error = mean_relative_error(run_poisoned(layer, batch, plan), written_out(layer, batch))
    assert 0.14 < error < 0.18


@pytest.mark.parametrize(
    "case",
    tiered(
        [(3, 2, 256, 80), (2, 1, 48, 320), (2, 1, 1296, 16), (7, 6, 192, 160), *ODD_COUNTS],
        always=[(3, 2, 256, 80)],
    ),
    ids=str,
)
def test_every_plan_on_sizes_that_end_inside_a_step(case):
    assert_every_plan_matches(*exact_case(MoeSpec(*case), "nvfp4", 2))


@pytest.mark.parametrize(
    "activation", [Activation("gelu_tanh"), Activation("silu", 7.0, 1.702, 1.0)], ids=str
)
def test_other_activations_in_float16(activation):
    assert_each_kind_matches(*exact_case(SHAPE, "nvfp4", 2, torch.float16, activation=activation))


def test_ranks_sum_to_the_whole_layer():
    layer, batch = normal_case(MoeSpec(2, 2, 64, 160), "nvfp4", 2)

    def share(rank):
        rows = {n: getattr(layer, n).unflatten(1, (2, 2, 80)) for n in ("w13", "w13_scale")}
        return {
            **{name: tensor[:, :, rank].flatten(1, 2) for name, tensor in rows.items()},
            **{name: getattr(layer, name).chunk(2, 2)[rank] for name in ("w2", "w2_scale")},
        }

    total = sum(call(layer, batch, **share(rank)).float() for rank in (0, 1))
    assert mean_relative_error(total, written_out(layer, batch)) < 0.005


def test_padding_remote_experts_zeros_and_nan_stay_in_their_rows():
    layer, batch = exact_case(SHAPE._replace(global_experts=8), "nvfp4", 7)
    ids = [[4, 7], [-1, -1], [5, -1], [0, 3], [6, 6], [7, 5], [4, 5]]
    batch.topk_ids.copy_(torch.tensor(ids))
    batch.x[5], batch.x[0, 16:32], layer.w2_scale.view(torch.uint8)[0, :, 1] = 0, 0, 0
    dirty = Batch(*(tensor.clone() for tensor in batch))
    dirty.x[1], dirty.x[3], dirty.x[6, 70] = torch.nan, torch.inf, torch.nan
    dirty.topk_weights[dirty.topk_ids < 0] = torch.nan
    for plan in plan_of_each_kind(layer, batch):
        clean, out = (run_poisoned(layer, each, plan) for each in (batch, dirty))
        assert_rows_match(clean, reference_moe(layer, batch, plan), plan)
        assert clean.any(1).tolist() == [True, False, True, False, True, False, True], plan
        assert torch.equal(out[:6], clean[:6]) and out[6].isnan().all(), plan
    assert dirty.topk_ids.tolist() == ids
    assert not call(layer, dirty, topk_ids=torch.full_like(dirty.topk_ids, -1)).any()
    assert call(layer, Batch(*(tensor[:0] for tensor in batch))).shape == (0, 128)


def test_every_route_to_one_expert_and_in_slabs(monkeypatch):
    layer, batch = exact_case(MoeSpec(8, 2, 528, 32), "nvfp4", 33)
    batch.topk_ids.fill_(5)
    monkeypatch.setattr(scratch, "_MOST_OUTPUTS_AT_ONCE", 0)
    monkeypatch.setattr(scratch, "_layout", scratch._layout.__wrapped__)
    for plan in {plan.block_scaled_mma: plan for plan in plans_of(layer, batch)}.values():
        expected = reference_moe(layer, batch, plan)
        assert_rows_match(run_poisoned(layer, batch, plan), expected, plan)


def test_flashinfers_layout_is_read_in_place():
    layer, batch = exact_case(MoeSpec(2, 2, 144, 80), "nvfp4", 2)

    def as_flashinfers(scale):
        stack = torch.stack([swizzled(each.view(torch.uint8)) for each in scale])
        return from_swizzled(stack, scale.shape[1], len(scale))

    theirs = dataclasses.replace(
        layer,
        w13=layer.w13.roll(80, 1),
        w13_scale=as_flashinfers(layer.w13_scale.view(torch.uint8).roll(80, 1)),
        w2_scale=as_flashinfers(layer.w2_scale),
        up_first=True,
    )
    assert torch.equal(reference_moe(theirs, batch), reference_moe(layer, batch))
    assert_each_kind_matches(theirs, batch)
    assert self_check(MoeOp(theirs, batch), DEVICE, plans_of(layer, batch)[-1:]).passed


def test_only_large_batches_of_a_w4a4_layer_get_four_bit_activations():
    spec = NVFP4_EXPERTS["deepseek-v3-tp8"]
    plans = [plan_at(schedule(spec, SM_120), tokens) for tokens in (1, 16, 832, 833, 8192)]
    assert [plan.block_scaled_mma for plan in plans] == [False, False, False, True, True]
    weight_only = spec._replace(format=NVFP4._replace(weight_only=True))
    assert not any(plan.block_scaled_mma for _, plan in schedule(weight_only, SM_120))
    assert plans[-1].is_sound(spec, SM_120, 8192) and weight_only.key != spec.key
    assert not plans[-1].is_sound(weight_only, SM_120, 8192)
    assert not plans[0]._replace(block_scaled_mma=True).is_sound(spec, SM_120, 1)


@pytest.mark.parametrize("name", NVFP4_EXPERTS)
def test_scratch_grows_with_the_batch_and_ends_below_fp8s(name):
    def size(format, tokens):
        spec = NVFP4_EXPERTS[name]._replace(format=format)
        return scratch.scratch_bytes(spec, tokens, torch.bfloat16)

    assert all(size(NVFP4, tokens) <= size(FP8_BLOCK, tokens) for tokens in (4096, 8192, 16384))
    assert all(a <= b for a, b in itertools.pairwise(size(NVFP4, n) for n in range(1, 8200, 7)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: {"w13_global_scale": None}, "w13_global_scale is a NoneType"),
        (
            lambda a: {"w2_global_scale": a["w13_global_scale"]},
            r"w2_global_scale has shape \[4, 2\]",
        ),
        (
            lambda a: {"w13_global_scale": a["w13_global_scale"].half()},
            "w13_global_scale has dtype",
        ),
        (lambda a: {"w2_scale": a["w2_scale"].view(torch.uint8)}, "w2_scale has dtype torch.uint8"),
        (lambda a: {"w13_scale": a["w13_scale"][..., :4]}, r"expected \[4, 128, 8\]"),
        (lambda a: {"w2": a["w2"].view(FP8)}, "w2 has dtype"),
        (lambda a: {"w2": a["w2"][..., :12]}, "w2 has 24 columns; expected a multiple of 16"),
        (lambda a: {"block_shape": (1, 32)}, "w13_global_scale is given; expected None, as MXFP4"),
        (lambda a: {"a1_scale": a["w2_global_scale"][0]}, "a1_scale is given"),
    ],
)
def test_a_wrong_argument_is_named(spoil, message):
    layer, batch = exact_case(SHAPE, "nvfp4", 1)
    with pytest.raises(ValueError, match=message):
        call(layer, batch, **spoil(arguments(layer, batch)))
