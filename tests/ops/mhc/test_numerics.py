"""The hyper-connections op against its reference."""

import pytest
import torch

from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.ops.base import for_each, op_for, tensors_in
from sm12x_plugin.ops.mhc.op import Constants, MhcOp, reference_mhc
from sm12x_plugin.ops.mhc.spec import MhcSpec
from sm12x_plugin.ops.table import TableOp
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.schedules import plan_at, plans_in
from tests.conftest import ON_GPU
from tests.layers import DEVICE
from tests.support.mhc import assert_results_match, case

SMALL = MhcSpec(64)
SPECS = [MhcSpec(128), MhcSpec(192, delayed=True)]
SPECS += [MhcSpec(4096), MhcSpec(5120, delayed=True), MhcSpec(7168), MhcSpec(8192)] * ON_GPU
PLANS = plans_in(MhcOp.of(SMALL).schedule(device_of(DEVICE)))
LARGE = PLANS[-1]
each_plan = pytest.mark.parametrize("plan", PLANS, ids=str)


@each_plan
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_every_result_matches_and_nothing_else_is_written(spec, plan):
    weights, batch = case(spec, plan.tokens + 1)
    before, padded = for_each(batch, torch.clone), for_each(batch, lambda t: torch.cat([t, t]))
    tokens = len(batch.x)
    actual = execute(weights, batch, plan, rows_of(padded, slice(tokens)))
    assert_results_match(actual, reference_mhc(weights, batch))
    for untouched in (batch, rows_of(padded, slice(tokens, None))):
        assert all(map(torch.equal, tensors_in(untouched), tensors_in(before)))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_batch_of_several_slabs_matches(spec, in_place):
    # The last slab is short, and the others end inside a tile, as tune's may.
    plan, op = LARGE._replace(slab=LARGE.tokens + 2 if ON_GPU else 3), op_for(spec)
    weights, batch = case(spec, 2 * plan.slab + 1)
    expected = reference_mhc(weights, batch)
    actual = (op.run_reusing if in_place else op.run)(weights, batch, plan)
    assert_results_match(actual, expected)
    assert (actual.residual is batch.residual) == in_place


@pytest.mark.skipif(not ON_GPU, reason="the interpreter runs one program at a time")
@pytest.mark.parametrize("spec", SPECS[2:], ids=str)
def test_a_whole_prefill_has_the_same_bits_in_place(spec):
    op, (weights, batch) = op_for(spec), case(spec, 8191)
    plan = plan_at(op.schedule(device_of(DEVICE)), 8191)
    apart = op.run(weights, batch, plan)
    some = slice(None, None, 61)
    assert_results_match(rows_of(apart, some), reference_mhc(weights, rows_of(batch, some)))
    in_place = op.run_reusing(weights, batch, plan)
    assert all(map(torch.equal, tensors_in(in_place), tensors_in(apart)))


@pytest.mark.parametrize("plan", PLANS[:-1], ids=str)
def test_decodes_kernels_never_work_in_place(plan):
    weights, batch = case(SMALL, 1)
    before = batch.residual.clone()
    op_for(SMALL).run_reusing(weights, batch, plan)
    assert torch.equal(batch.residual, before)


@each_plan
@pytest.mark.parametrize("iterations", [1, 20])
def test_logits_far_apart_leave_the_sinkhorn_steps_finite(plan, iterations):
    weights, batch = case(SMALL, 2, Constants(iterations=iterations))
    weights.bias[8:] = torch.tensor([90.0, 0, -90, -200]).repeat(4)
    assert_results_match(execute(weights, batch, plan), reference_mhc(weights, batch))


@each_plan
def test_the_projection_keeps_more_than_bfloat16s_bits(plan):
    weights, batch = case(SMALL, 2)
    batch.comb.copy_(torch.eye(4)), batch.post.zero_()  # So the streams have nothing to round.
    assert_results_match(execute(weights, batch, plan), reference_mhc(weights, batch), 5e-5)


@each_plan
def test_a_graphs_padding_spoils_no_other_token(plan):
    weights, batch = case(SMALL, 3)
    batch.x[0], batch.residual[2], batch.x[2] = torch.nan, 0, 0
    results = execute(weights, batch, plan), reference_mhc(weights, batch)
    assert_results_match(*(rows_of(result, slice(1, None)) for result in results))


@pytest.mark.parametrize("field", [None, "x", "residual", "post", "comb", "pre"])
def test_the_self_check_reads_every_result(field, monkeypatch):
    def run(self, weights, batch, plan, out):
        TableOp.run(self, weights, batch, plan, out)
        if field:
            getattr(out, field)[-1] *= 1.05
        return out

    monkeypatch.setattr(MhcOp, "run", run)
    report = self_check(MhcOp.of(MhcSpec(SMALL.hidden, delayed=True)), DEVICE, PLANS[:1])
    assert bool(report.passed) is (field is None)


def execute(weights, batch, plan, out=None):
    return op_for(batch.spec).run(weights, batch, plan, out)


def rows_of(rows, chosen):
    return for_each(rows, lambda tensor: tensor[chosen])
