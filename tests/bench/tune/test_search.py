"""The search, against made-up times."""

import dataclasses
import math
import random
from itertools import chain

import pytest

from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.bench.tune.search import _variations, search
from sm12x_plugin.core.formats import FP8_BLOCKS, FP8_CHANNEL, MXFP4, MXFP6_E3M2, NVFP4
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.device import describe
from tests.layers import DEVICE, HAS_DOT_SCALED
from tests.support.models import LINEARS, MODELS, NVFP4_EXPERTS, PACKED_LINEARS
from tests.support.plans import plan_for

SM120 = describe((12, 0), 188, "3.8.0")
V3, V4 = MoeSpec(256, 8, 7168, 256), MoeSpec(256, 6, 4096, 1024, MXFP4)
DENSE = LinearSpec(7168, 2048)


def searched(layer, cost, device=SM120):
    def measure(title, trials):
        return {trial: cost(trial) for trial in trials}

    return {contest.tokens: contest for contest in search([layer], device, measure)}


def test_changes_that_help_are_combined():
    def cost(trial):
        plan = trial.plan
        return (
            100 - 10 * (plan.gate_up.stages == 4) - 20 * (plan.down.warps == 8) + 99 * plan.decode
        )

    contest = searched(V3, cost)[64]
    gate_up, down = (
        contest.planned.gate_up._replace(stages=4),
        contest.planned.down._replace(warps=8),
    )
    assert contest.best == contest.planned._replace(gate_up=gate_up, down=down)
    assert contest.gain == pytest.approx(100 / 70)


@pytest.mark.parametrize("layer", [V3, V4, DENSE], ids=["fp8", "mxfp4", "linear"])
def test_each_size_gets_the_faster_mma(layer):
    found = searched(layer, lambda trial: 1 + (trial.plan.block_scaled_mma == (trial.tokens < 64)))
    assert all(contest.best.block_scaled_mma == (size >= 64) for size, contest in found.items())


@pytest.mark.parametrize(("layer", "first"), [(V3, 1024), (DENSE, 256)], ids=["moe", "linear"])
def test_no_speed_buys_four_bit_activations_for_a_small_batch(layer, first):
    found = searched(layer._replace(format=NVFP4), lambda trial: 2 - trial.plan.block_scaled_mma)
    assert all(contest.best.block_scaled_mma == (size >= first) for size, contest in found.items())


def test_a_card_without_the_block_scaled_mma_never_tries_it():
    tried = []
    searched(V4, lambda trial: tried.append(trial.plan) or 1, describe((9, 0), 132, "3.8.0"))
    assert tried and not any(plan.block_scaled_mma for plan in tried)


@pytest.mark.parametrize(("first", "again"), [(98, 98), (80, 100), (80, math.inf)])
def test_a_small_gain_or_one_that_does_not_repeat_is_not_kept(first, again):
    found = searched(DENSE, lambda t: (again if t.repeat else first) if t.plan.warps == 2 else 100)
    assert all((contest.best, contest.gain) == (contest.planned, 1) for contest in found.values())


def test_a_plan_that_works_replaces_one_that_does_not():
    found = searched(V3, lambda trial: math.inf if trial.plan.block_scaled_mma else 1)
    assert all(c.gain == math.inf and not c.best.block_scaled_mma for c in found.values())
    found = searched(V3, lambda trial: math.inf)
    assert all((contest.best, contest.gain) == (contest.planned, 0) for contest in found.values())


def test_a_result_reaches_only_batches_like_the_one_that_was_timed():
    ranges = [(c.fewest_tokens, c.most_tokens) for c in searched(V3, lambda _: 1).values()]
    # The planner changes plans after 2, 16, 384 and 2304 tokens.
    assert ranges == [(1, 2), (3, 8), (9, 16), (33, 128), (129, 384), (513, 2048), (2305, 2**24)]


@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "block-scaled"])
def test_the_planners_own_plans_are_sound_and_are_not_pruned(scaled):
    device = dataclasses.replace(SM120, block_scaled_mma=scaled)
    others = LINEARS, NVFP4_EXPERTS, PACKED_LINEARS
    for shape in [*(model.spec for model in MODELS.values()), *chain(*map(dict.values, others))]:
        for most, plan in op_for(shape).schedule(device):
            assert plan.is_sound(shape, device, most), (shape, plan)
            assert plan.stage_bytes(shape) <= 101_376, (shape, plan)


@pytest.mark.parametrize(
    "layer",
    [
        MoeSpec(4, 3, 288, 96),
        LinearSpec(72, 600, FP8_BLOCKS[64, 32], groups=2),
        *(
            pytest.param(layer, marks=pytest.mark.exhaustive)
            for layer in (
                MoeSpec(4, 2, 256, 64, FP8_CHANNEL),
                MoeSpec(4, 2, 256, 96, MXFP4),
                MoeSpec(4, 2, 256, 96, NVFP4),
                LinearSpec(72, 592, NVFP4),
                LinearSpec(72, 608, MXFP6_E3M2),
            )
        ),
    ],
    ids=lambda layer: f"{layer.op}-{layer.format.name}",
)
def test_plans_far_from_the_planners_are_right_if_they_are_sound(layer):
    """A file may hold any of them, and the public ops do not check numbers."""
    choose = random.Random(0).choice
    device = dataclasses.replace(
        SM120, block_scaled_mma=HAS_DOT_SCALED and layer.format.name != "block"
    )
    plans = [plan_for(layer, tokens, device) for tokens in (1, 16)]
    for _ in range(12):
        plans = [
            choose(
                [other for other in _variations(layer, plan) if other.is_sound(layer, device, 64)]
            )
            for plan in plans
        ]
    assert [result.passed for result in self_check(op_for(layer), DEVICE, plans).results] == [
        True,
        True,
    ]
