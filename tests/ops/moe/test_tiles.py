"""Tile settings that select other code in the kernels, on shapes that they do not divide."""

import pytest

from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe.tiles import Tile
from sm12x_plugin.runtime.device import device_of
from tests.layers import (
    DEVICE,
    assert_rows_match,
    exact_case,
    plans_of,
    run_poisoned,
    sorted_plans_of,
)
from tests.support.plans import plan_for
from tests.support.tiers import tiered


def assert_matches(layer, batch, plan):
    assert_rows_match(run_poisoned(layer, batch, plan), reference_moe(layer, batch), plan)


@pytest.mark.parametrize("format", ["block", "channel", "mxfp4"])
@pytest.mark.parametrize("early", tiered([0, 1, 2, 16], always=[1, 16]))
def test_any_share_of_the_weights_may_be_read_early(format, early):
    layer, batch = exact_case(MoeSpec(3, 2, 64, 288), format, 2)
    batch.topk_ids[1, 0] = -1
    plan = plans_of(layer, batch)[0]
    assert_matches(layer, batch, plan._replace(down=plan.down._replace(early=early)))


@pytest.mark.parametrize(("group", "depth"), [(128, 64), (128, 256), (64, 128), (32, 128)])
def test_scales_read_a_step_ahead_meet_their_own_columns(group, depth):
    layer, batch = exact_case(MoeSpec(3, 2, 32, 416, FP8_BLOCKS[128, group]), "block", 1)
    plan = plans_of(layer, batch)[0]
    assert_matches(layer, batch, plan._replace(down=plan.down._replace(k=depth, early=0)))


@pytest.mark.parametrize("format", ["block", "channel"])
def test_the_tile_of_32_routes_for_very_wide_experts(format):
    layer, batch = exact_case(MoeSpec(2, 2, 40, 300), format, 33)
    wide = layer.spec(2)._replace(inner=14336)
    plan = plan_for(wide, 16, device_of(DEVICE))
    assert plan.gate_up.m == 32
    assert_matches(layer, batch, plan)


@pytest.mark.parametrize("format", ["block", "channel", "tensor"])
@pytest.mark.parametrize("sweep", [2, 3, 64])
def test_a_sweep_need_not_divide_the_output(format, sweep):
    layer, batch = exact_case(MoeSpec(2, 2, 600, 160), format, 3)
    plan = sorted_plans_of(layer, batch)[1]
    assert_matches(layer, batch, plan._replace(down=plan.down._replace(sweep=sweep)))


@pytest.mark.parametrize(("hidden", "inner"), [(256, 256), (328, 192), (296, 200)])
def test_tall_tiles_with_block_scales(hidden, inner):
    layer, batch = exact_case(MoeSpec(2, 2, hidden, inner), "block", 140)
    tall = Tile(128, 128, 128, 8, 3)
    assert_matches(layer, batch, sorted_plans_of(layer, batch)[1]._replace(gate_up=tall, down=tall))
