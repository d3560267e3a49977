import itertools

import pytest
import torch

from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.core.formats import formats_of
from sm12x_plugin.ops.linear import op as linear_op
from sm12x_plugin.ops.linear.op import execute
from sm12x_plugin.ops.linear.plan import Plan, schedule
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.device import describe, device_of
from sm12x_plugin.runtime.launch import ceil_div
from tests.support.linears import exact_call
from tests.support.plans import plan_for, reachable_plans

CARDS = [describe((12, 0), 188, "3.8"), describe((12, 1), 48, "3.8"), describe((8, 9), 142, "3.8")]
SHAPES = [
    LinearSpec(n, k) for n, k in itertools.product([1, 512, 2112, 129280], [1, 256, 7168, 65536])
]


@pytest.mark.parametrize("format", formats_of("linear"), ids=str)
def test_a_tuned_plans_fallback_is_sound(format):
    shape = LinearSpec(7168, 2048, format)
    for m, k in itertools.product([64, 128, 256], [128, 256, 512]):
        plan = Plan(m, 64, k, 8, 3, block_scaled_mma=True)
        assert all(each.is_sound(shape, CARDS[0], 8192) for each in (plan, plan.fallback())), plan


@pytest.mark.parametrize("card", CARDS, ids=lambda card: str(card.sm_count))
def test_thresholds_rise_and_split_scratch_stays_small(card):
    for shape in SHAPES:
        limits = [most for most, _ in schedule(shape, card)]
        assert limits == sorted(set(limits))
        for most, plan in schedule(shape, card):
            assert plan.parts == 1 or 4 * plan.parts * most * shape.n <= 8 * 2**20, (shape, plan)
            assert plan_for(shape, most, card) == plan


def programs(plan, n, tokens):
    return ceil_div(tokens, plan.m) * ceil_div(n, plan.n) * plan.parts


@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_a_narrow_layer_still_fills_the_card(tokens):
    plan = plan_for(LinearSpec(512, 7168), tokens, CARDS[0])
    assert programs(plan, 512, tokens) >= CARDS[0].sm_count / 2


@pytest.mark.parametrize("card", CARDS, ids=lambda card: str(card.sm_count))
def test_parts_never_take_a_second_wave_of_programs(card):
    for shape in SHAPES:
        for most, plan in schedule(shape, card):
            assert plan.parts == 1 or programs(plan, shape.n, most) <= card.sm_count, (shape, plan)
            assert plan.is_sound(shape, card, most), (shape, plan)


def test_the_wide_tile_gets_a_fourth_stage_only_where_two_programs_still_fit():
    cards = describe((9, 0), 132, "3.8"), describe((12, 0), 132, "3.8")
    assert [plan_for(LinearSpec(7168, 2048), 256, card).stages for card in cards] == [4, 3]


def test_the_self_check_distrusts_only_the_faulty_variant(monkeypatch):
    def card(call, out, plan):
        faulty = call._replace(weight_scale=call.weight_scale.flip(2))
        return execute(faulty if plan == plans[1] else call, out, plan)

    monkeypatch.setattr(linear_op, "execute", card)
    call = exact_call(LinearSpec(64, 512), 1)
    plans = reachable_plans(call.spec, device_of(call.x.device))[:4]
    results, trusted = self_check(linear_op.LinearOp(call, torch.bfloat16), call.x.device, plans)
    expected = {plan: plan for plan in plans if plan != plans[1]}
    if plans[1].block_scaled_mma:  # Then the same tiles on the plain MMA stand in.
        expected[plans[1]] = plans[1].fallback()
    assert trusted == expected and len(results) >= len(plans) >= 3
