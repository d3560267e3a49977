"""How the hyper-connections cut a large batch into slabs."""

from dataclasses import replace

import pytest
import torch

from sm12x_plugin.core.tuning import Step, Tuning
from sm12x_plugin.ops.mhc.op import MhcOp, Plan, Streams
from sm12x_plugin.ops.mhc.spec import MhcSpec
from sm12x_plugin.runtime.device import INTERPRETER
from sm12x_plugin.runtime.schedules import plan_at

MIB = 2**20
V4 = MhcSpec(4096)
SPECS = [V4, MhcSpec(5120, delayed=True), MhcSpec(7168)]


def on_meta(table):
    return {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in table.items()}


@pytest.mark.parametrize("l2_mib", [24, 96, 128])
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_slabs_inputs_and_outputs_use_l2_and_fit_it(spec, l2_mib):
    op = MhcOp.of(spec)
    plan = plan_at(op.schedule(replace(INTERPRETER, l2_bytes=l2_mib * MIB)), 8192)
    moved = op.work(Streams(**on_meta(op.tensors(plan.slab).batch))).activation_bytes
    assert 1 / 3 < moved / (l2_mib * MIB) < 2 / 3


@pytest.mark.parametrize("tokens", [129, 1024, 1025, 8192, 200_000])
@pytest.mark.parametrize("l2_mib", [0, 128, 4096])
def test_the_slabs_cover_any_batch_in_bounded_scratch(tokens, l2_mib):
    op, device = MhcOp.of(V4), replace(INTERPRETER, l2_bytes=l2_mib * MIB)
    _, batch, out, scratch = map(on_meta, op.tensors(tokens))
    plan = plan_at(op.schedule(device), tokens)
    launches = op.build(
        plan, device, op.pattern, Streams(**batch), Streams(**out), *scratch.values()
    )
    sizes = [launch.arguments["tokens"] for launch in launches[::2]]
    assert sum(sizes) == tokens and max(sizes) <= len(scratch["partials"])
    assert scratch["partials"].nbytes < 7 * MIB


def tuned(*step):
    tuning = Tuning(plans={V4.key: [Step(*step)]})
    return MhcOp.of(V4).schedule(replace(INTERPRETER, tuning=tuning))


def test_a_plan_that_was_stored_without_a_slab_still_serves():
    assert plan_at(tuned(3, 8, {"tokens": 16}), 4) == Plan(16)


def test_tune_may_choose_another_slab():
    assert plan_at(tuned(2049, V4.max_tokens, {"tokens": 64, "slab": 256}), 8192) == Plan(64, 256)


@pytest.mark.parametrize(
    "knobs", [dict(tokens=64, slab=2048), dict(tokens=64, slab=0), dict(tokens=16)]
)
def test_but_not_one_past_the_scratch_nor_decodes_kernels(knobs):
    with pytest.warns(match="the kernels cannot run one of them"):
        assert tuned(129, 512, knobs) == MhcOp.of(V4).schedule(INTERPRETER)
