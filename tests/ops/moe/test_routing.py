"""Padding, remote experts, ids out of range and skew."""

import pytest
import torch

from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.layers import (
    DEVICE,
    FP8_FORMATS,
    assert_every_plan_matches,
    assert_rows_match,
    call,
    exact_case,
    expected_of_every_plan,
    plans_of,
    run_every_plan,
    run_poisoned,
    sorted_plans_of,
)
from tests.support.tiers import tiered

SHAPE = MoeSpec(4, 2, 128, 32)
HALF_REMOTE = SHAPE._replace(global_experts=8)


def routed(batch, ids, dtype=torch.int32):
    return batch._replace(topk_ids=torch.tensor(ids, dtype=dtype, device=DEVICE))


@pytest.mark.parametrize("format", tiered([*FP8_FORMATS, "mxfp4"], ["block", "tensor"]))
def test_garbage_in_padding_changes_nothing(format):
    layer, batch = exact_case(SHAPE, format, 5)
    ids = [[0, 1], [-1, -1], [2, -1], [-1, -1], [-1, -1]]
    batch = routed(batch, ids)
    clean, expected = run_every_plan(layer, batch), expected_of_every_plan(layer, batch)

    batch.x[1], batch.x[3], batch.x[4] = torch.nan, torch.inf, 30000.0
    batch.topk_weights[batch.topk_ids < 0] = torch.nan
    for name, dirty in run_every_plan(layer, batch).items():
        assert torch.equal(dirty, clean[name]), name
        assert not dirty[[1, 3, 4]].any(), name
        assert_rows_match(dirty, expected[name], name)
    assert batch.topk_ids.tolist() == ids


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_a_batch_of_nothing_but_padding_is_zero(format):
    layer, batch = exact_case(SHAPE, format, 2)
    batch.x.fill_(torch.nan)
    for name, out in run_every_plan(layer, routed(batch, [[-1, -1]] * 2)).items():
        assert not out.any(), name


@pytest.mark.parametrize("format", ["block", "channel", "mxfp4"])
def test_nan_in_a_live_token_shows_there_and_nowhere_else(format):
    layer, batch = exact_case(SHAPE, format, 2)
    clean = run_every_plan(layer, batch)
    batch.x[0, 5] = torch.nan
    for name, out in run_every_plan(layer, batch).items():
        assert out[0].isnan().all() and torch.equal(out[1], clean[name][1]), name


@pytest.mark.parametrize("format", [*FP8_FORMATS, "mxfp4"])
def test_a_token_with_only_remote_experts_is_zero(format):
    layer, batch = exact_case(HALF_REMOTE, format, 3)
    expected = assert_every_plan_matches(layer, routed(batch, [[0, 3], [1, 6], [7, 4]]))
    assert expected.any(dim=1).tolist() == [False, True, True]


def test_an_expert_map_renumbers_experts():
    layer, batch = exact_case(SHAPE, "block", 2)
    expert_map = torch.tensor([-1, 3, 0, -1, 2, 1], device=DEVICE)
    mapped = call(layer, routed(batch, [[1, 2], [5, 0]]), expert_map=expert_map)
    assert_rows_match(mapped, reference_moe(layer, routed(batch, [[3, 0], [1, -1]])))


@pytest.mark.parametrize("shape", [SHAPE, HALF_REMOTE], ids=["direct", "mapped"])
def test_ids_out_of_range_count_as_padding(shape):
    layer, batch = exact_case(shape, "tensor", 4)
    count = shape.global_experts or shape.experts
    # 2 ** 32 + 1 would be expert 1 if it were narrowed before it was checked.
    wild = [[count - 1, count], [2**31 - 1, -7], [2**32 + 1, count - 2], [-(2**40), 2**40]]
    tame = [[count - 1, -1], [-1, -1], [-1, count - 2], [-1, -1]]
    expected = reference_moe(layer, routed(batch, tame))
    for name, out in run_every_plan(layer, routed(batch, wild, torch.int64)).items():
        assert_rows_match(out, expected, name)


def test_map_entries_out_of_range_count_as_remote():
    layer, batch = exact_case(HALF_REMOTE, "block", 2)
    batch = routed(batch, [[0, 7], [1, 2]])
    expected = reference_moe(layer, batch)
    layer.expert_map[:3] = torch.tensor([4, 2**31 - 1, -9])
    for name, out in run_every_plan(layer, batch).items():
        assert_rows_match(out, expected, name)


def test_one_expert_twice_in_a_row():
    layer, batch = exact_case(SHAPE, "block", 2)
    assert_every_plan_matches(layer, routed(batch, [[3, 3], [0, 0]]))


@pytest.mark.parametrize("tokens", [64, 129])
def test_every_route_to_one_expert(tokens):
    layer, batch = exact_case(MoeSpec(16, 2, 64, 32), "channel", tokens)
    batch.topk_ids.fill_(11)
    expected = reference_moe(layer, batch)
    for plan in sorted_plans_of(layer, batch):
        assert_rows_match(run_poisoned(layer, batch, plan), expected, plan)


@pytest.mark.parametrize("format", tiered([*FP8_FORMATS, "mxfp4", "mxfp8", "nvfp4"], ["mxfp4"]))
@pytest.mark.parametrize(
    "ids",
    [
        [[2, 3]] * 16,
        [[3, 3]] * 9,
        [[token % 4, -1 if token % 3 else 0] for token in range(13)],
    ],
    ids=["all shared", "three tiles of one expert", "some shared"],
)
def test_tokens_that_share_experts_are_grouped_without_a_sort(format, ids):
    layer, batch = exact_case(SHAPE, format, len(ids))
    batch = routed(batch, ids)
    plans = [plan for plan in plans_of(layer, batch) if plan.grouped]
    assert plans
    for plan in plans:
        expected = reference_moe(layer, batch, plan)
        assert_rows_match(run_poisoned(layer, batch, plan), expected, plan)


def test_the_routing_that_needs_the_most_tiles():
    layer, batch = exact_case(MoeSpec(4, 1, 64, 32), "block", 4 * 17)
    batch = routed(batch, [[token % 4] for token in range(4 * 17)])
    plan = sorted_plans_of(layer, batch)[0]
    assert plan.gate_up.m == 16
    assert_rows_match(run_poisoned(layer, batch, plan), reference_moe(layer, batch))


def test_tiles_taken_in_bands():
    layer, batch = exact_case(MoeSpec(12, 2, 256, 64), "block", 20)
    plan = sorted_plans_of(layer, batch)[0]
    plan = plan._replace(gate_up=plan.gate_up._replace(band=8), down=plan.down._replace(band=3))
    assert_rows_match(run_poisoned(layer, batch, plan), reference_moe(layer, batch))


@pytest.mark.exhaustive
def test_more_routes_than_one_pass_of_the_sort():
    layer, (x, weights, ids) = exact_case(MoeSpec(8, 8, 32, 16), "tensor", 300)
    ids[:, 1:] = -1
    batch = Batch(x, weights, ids)
    assert_rows_match(call(layer, batch), reference_moe(layer, batch))
