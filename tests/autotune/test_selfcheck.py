"""What the self-check does with a variant that fails."""

import dataclasses

import pytest
import torch
import triton

from sm12x_plugin.autotune import faults, selfcheck
from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.ops.base import worst_row_error
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.op import execute
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.ops.moe.synthetic import meta_layer
from sm12x_plugin.runtime.device import describe, device_of
from tests.layers import DEVICE, normal_batch, plans_of, seeded

SHAPE = MoeSpec(4, 2, 256, 32, FP8_BLOCKS[32, 128])
LAYER = dataclasses.replace(meta_layer(SHAPE), activation=Activation(limit=10.0))
BATCH = normal_batch(SHAPE, 1, torch.bfloat16, seeded())


def with_layer(**changes):
    def faulty(layer, batch, out, plan):
        changed = {name: change(getattr(layer, name)) for name, change in changes.items()}
        return execute(dataclasses.replace(layer, **changed), batch, out, plan)

    return faulty


def last_row_unwritten(layer, batch, out, plan):
    out[:-1] = execute(layer, batch, out.clone(), plan)[:-1]
    return out


def does_not_compile(*_):
    raise RuntimeError("long listing\nptxas fatal")


def test_sound_kernels_pass():
    results, trusted = selfcheck.self_check(moe_op.MoeOp(LAYER, BATCH), DEVICE)
    assert trusted == {plan: plan for plan in plans_of(LAYER, BATCH)}
    assert len(results) == len(trusted)


@pytest.mark.parametrize(
    "faulty",
    [
        with_layer(w13_scale=lambda scale: scale.flip(2)),
        with_layer(w2_scale=lambda scale: scale * 1.03),
        with_layer(activation=lambda _: Activation()),
        last_row_unwritten,
        does_not_compile,
    ],
    ids=["scale order", "3% off", "clamp dropped", "row unwritten", "no build"],
)
def test_only_the_faulty_variant_is_distrusted(monkeypatch, faulty):
    *decode, bad, good = plans_of(LAYER, BATCH)

    def card(layer, batch, out, plan):
        return (faulty if plan.gate_up == bad.gate_up else execute)(layer, batch, out, plan)

    monkeypatch.setattr(moe_op, "execute", card)
    assert list(selfcheck.self_check(moe_op.MoeOp(LAYER, BATCH), DEVICE).passed) == [*decode, good]


def test_the_plain_mma_stands_in_for_a_faulty_block_scaled_one(monkeypatch):
    device = dataclasses.replace(device_of(DEVICE), block_scaled_mma=True)
    monkeypatch.setattr(selfcheck, "device_of", lambda _: device)
    monkeypatch.setattr(
        moe_op,
        "execute",
        lambda *a: (does_not_compile if a[-1].block_scaled_mma else execute)(*a),
    )
    results, trusted = selfcheck.self_check(moe_op.MoeOp(LAYER, BATCH), DEVICE)
    assert {str(plan): str(variant) for plan, variant in trusted.items()} == {
        f"{name}/scaled-mma": name
        for name in ("decode-early", "grouped-8", "prefill-16", "prefill-64")
    }
    assert str(results[0]) == "decode-early/scaled-mma: RuntimeError: ptxas fatal"


@pytest.mark.parametrize("damage", ["cannot be made", "has an emptied file"])
def test_tritons_cache_is_named_and_the_variant_is_not_blamed(monkeypatch, tmp_path, damage):
    (tmp_path / "my cache" / "KEY").mkdir(parents=True)
    (emptied := tmp_path / "my cache" / "KEY" / "kernel.cubin").touch()
    folder, remedy = emptied / "cache", "Make it writable"
    if damage == "has an emptied file":
        folder, remedy = tmp_path / "my cache", f"rm -r '{emptied.parent}'"
    probe = selfcheck.Probe(moe_op.MoeOp(LAYER, BATCH), DEVICE)
    monkeypatch.setattr(moe_op, "execute", does_not_compile)
    with triton.knobs.cache.scope(), pytest.raises(OSError, match=f"cache in {folder}: .*{remedy}"):
        triton.knobs.cache.dir = str(folder)
        probe.check(plans_of(LAYER, BATCH)[0])


@pytest.mark.parametrize(
    ("disabled", "remedy"),
    [
        ("race", "SM12X_DISABLE=block-scaled-mma,race avoids it"),
        ("block-scaled-mma", "SM12X_DISABLE=block-scaled-mma,dependent-launch avoids it"),
        ("block-scaled-mma,dependent-launch", "SM12X_OPS=linear,mhc,moe_block,attention avoids it"),
    ],
)
def test_each_switch_takes_effect_and_a_fault_names_the_next(monkeypatch, disabled, remedy):
    monkeypatch.setenv("SM12X_DISABLE", disabled)
    card, op = describe((12, 0), 188, "3.8.0"), moe_op.MoeOp.of(SHAPE)
    (_, plan), *_ = op.schedule(card)
    for launch in op.launches(plan, card):
        assert launch.arguments["PDL"] == ("dependent-launch" not in disabled)
        assert not (launch.arguments.get("SCALED_MMA") and "mma" in disabled)
    assert faults.remedy(SHAPE, plan, card).startswith(remedy)


def test_one_bad_row_is_not_averaged_away():
    expected = torch.ones(1000, 8)
    expected[0] = 0
    actual = expected.clone()
    assert worst_row_error(actual, expected) == 0
    actual[7] *= 1.5
    assert worst_row_error(actual, expected) == pytest.approx(0.5)
    actual[0, 0] = 1e-20
    assert worst_row_error(actual, expected) == torch.inf
