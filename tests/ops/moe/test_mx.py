"""MXFP4 and MXFP8 weights, on the plain MMA and on the block-scaled one."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F

from sm12x_plugin.core.formats import FORMATS, MXFP4
from sm12x_plugin.ops.moe import api
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.plan import planned
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.dtypes import FP8, from_swizzled
from tests.conftest import ON_GPU
from tests.layers import (
    DEVICE,
    MX_FORMATS,
    arguments,
    assert_every_plan_matches,
    assert_rows_match,
    call,
    exact_case,
    mean_relative_error,
    normal_case,
    plans_of,
    run_every_plan,
    run_poisoned,
    seeded,
    sorted_plans_of,
    worst_row_error,
)
from tests.support.linears import swizzled
from tests.support.tiers import tiered

# From the OCP Microscaling Formats specification.
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
CLAMP = Activation(limit=10.0)


def stored(codes, format):
    """Weights of these e2m1 codes, in either format."""
    if format == "mxfp8":
        return torch.tensor(E2M1, device=DEVICE)[codes].to(FP8)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def scales(*size, byte=127):
    return torch.full(size, byte, dtype=torch.uint8, device=DEVICE)


def powers_of_two(scale_bytes):
    """CUDA's pow is not exact."""
    table = [2.0 ** (byte - 127) for byte in range(255)]
    return torch.tensor(table, dtype=torch.float64, device=DEVICE)[scale_bytes.long()]


def reading_w2(codes, w2_scale, format, columns):
    """A layer and a batch whose token t gives 32 times column `columns[t]` of w2."""
    hidden, inner = codes.shape
    w13 = torch.zeros(2, inner, hidden, dtype=torch.int64, device=DEVICE)
    w13[:, columns, range(len(columns))] = 2  # The code of 1.
    # The gate is 32, which SiLU leaves as it is, and up is 1.
    w13_scale = torch.cat([scales(1, inner, hidden // 32, byte=b) for b in (132, 127)], dim=1)
    w13 = stored(w13.view(1, 2 * inner, hidden), format)
    layer = MoeWeights(
        w13, stored(codes[None], format), w13_scale, w2_scale[None], format=FORMATS[format]
    )
    x = torch.eye(len(columns), hidden, dtype=torch.bfloat16, device=DEVICE)
    ids = torch.zeros(len(columns), 1, dtype=torch.int32, device=DEVICE)
    return layer, Batch(x, torch.ones_like(ids).float(), ids)


def test_every_fp4_code_in_every_place_of_a_group():
    index = torch.arange(32, device=DEVICE)
    codes = (index[:, None] + index + index // 16 * index[:, None]) % 16
    codes[16:] = (index[:16, None] + 3 * index) % 16
    assert all(len(column.unique()) == 16 for column in codes.T)
    layer, batch = reading_w2(codes, scales(32, 1), "mxfp4", list(range(32)))
    expected = 32 * torch.tensor(E2M1, device=DEVICE)[codes].T
    assert torch.equal(reference_moe(layer, batch).float(), expected)
    for plan in plans_of(layer, batch):
        tokens = 8 if plan.decode and not ON_GPU else 32  # A word's worth: decode is slow here.
        actual = run_poisoned(layer, Batch(*(part[:tokens] for part in batch)), plan)
        assert torch.equal(actual.float(), expected[:tokens]), plan


@pytest.mark.parametrize("format", tiered(MX_FORMATS, always=["mxfp4"]))
@pytest.mark.parametrize("inner", [128, 96], ids=["scales in words", "scales in bytes"])
def test_any_spread_of_scales_within_a_row(format, inner):
    """The smallest scales come out exactly, beside the largest."""
    groups = inner // 32
    codes = torch.randint(16, (32, inner), generator=seeded(), device=DEVICE)
    w2_scale = torch.randint(247, (32, groups), generator=seeded(), device=DEVICE).byte()
    w2_scale[0, :3] = torch.tensor([1, 246, 127])
    w2_scale[1, :3] = torch.tensor([246, 0, 1])
    codes[:2] = 7
    # A vast scale on a group of zeros is no NaN.
    w2_scale[2], codes[2] = 254, 0
    columns = [33 * group for group in range(groups)]
    layer, batch = reading_w2(codes, w2_scale, format, columns)
    values = torch.tensor(E2M1, device=DEVICE).double()[codes[:, columns]]
    expected = (32 * values * powers_of_two(w2_scale)).T
    assert torch.equal(reference_moe(layer, batch).double(), expected)
    for plan in plans_of(layer, batch):
        rows = w2_scale.T >= 0
        if plan.block_scaled_mma and not device_of(DEVICE).block_scaled_mma:
            rows = w2_scale.T > 0  # Triton's emulation reads byte 0 as zero. No plan ships it.
        assert torch.equal(run_poisoned(layer, batch, plan).double()[rows], expected[rows]), plan


def test_a_scale_byte_of_255_is_nan_even_under_the_clamp():
    layer, batch = exact_case(MoeSpec(2, 1, 128, 32), "mxfp4", 2, activation=CLAMP)
    layer = dataclasses.replace(layer, w13_scale=layer.w13_scale.contiguous())
    layer.w13_scale[1, 5, 2] = 255
    batch.topk_ids.copy_(torch.tensor([[0], [1]]))
    for plan in plans_of(layer, batch):
        if not plan.block_scaled_mma or ON_GPU:  # The interpreter's MMA takes it for infinity.
            out = run_poisoned(layer, batch, plan)
            assert out[0].isfinite().all() and out[1].isnan().all(), plan


@pytest.mark.parametrize("seed", tiered(range(6), always=range(2)))
def test_random_layers_match_the_reference(seed):
    rng = random.Random(seed)
    experts = rng.randint(2, 7)
    hidden, inner = rng.choice([96, 256, 288]), rng.choice([32, 96, 128])
    shape = MoeSpec(
        experts, rng.randint(1, 2), hidden, inner, MXFP4, rng.choice([None, experts + 3])
    )
    activation = rng.choice([CLAMP, Activation("gelu"), Activation("silu", 7.0, 1.702, 1.0)])
    dtype = rng.choice([torch.bfloat16, torch.float16])
    layer, batch = exact_case(shape, MX_FORMATS[seed % 2], 2, dtype, seed, activation=activation)
    batch.topk_ids[0, -1] = -1
    batch.topk_ids[1, 0] = (shape.global_experts or experts) - 1
    assert assert_every_plan_matches(layer, batch)[1].any()


@pytest.mark.parametrize("format", tiered(MX_FORMATS, always=["mxfp4"]))
@pytest.mark.parametrize(("hidden", "inner"), [(64, 288), (64, 576), (1280, 32)])
def test_rows_that_end_inside_a_step(format, hidden, inner):
    assert_every_plan_matches(
        *exact_case(MoeSpec(2, 1, hidden, inner), format, 1, activation=CLAMP)
    )


@pytest.mark.parametrize("unrounded", [False, True], ids=["fp8", "16-bit"])
@pytest.mark.parametrize("format", MX_FORMATS)
def test_the_call_beside_the_layer_written_out(format, unrounded, monkeypatch):
    layer, batch = normal_case(MoeSpec(4, 2, 256, 128), format, 6)
    monkeypatch.setattr(api, "schedule", lambda *of: planned(*of, unrounded))

    def dequantized(weight, scale):
        if format == "mxfp4":
            codes = torch.stack([weight % 16, weight // 16], -1).flatten(1).long()
            weight = torch.tensor(E2M1, device=DEVICE)[codes]
        return weight.double() * powers_of_two(scale).repeat_interleave(32, 1)

    def as_mxfp8(row):
        groups = row.bfloat16().double().view(-1, 32)
        scale = powers_of_two((groups.abs().amax(1, keepdim=True) / 448).log2().ceil() + 127)
        return ((groups / scale).to(FP8).double() * scale).flatten()

    def written_out(x, limit, rounded):
        out = torch.zeros_like(x, dtype=torch.float64)
        for token, ids in enumerate(batch.topk_ids):
            for weight, e in zip(batch.topk_weights[token], ids, strict=True):
                w13 = dequantized(layer.w13[e], layer.w13_scale[e])
                gate, up = (w13 @ rounded(x[token])).bfloat16().chunk(2)
                h = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
                out[token] += weight * (dequantized(layer.w2[e], layer.w2_scale[e]) @ rounded(h))
        return out

    # Unquantized activations: gate, up and h each carry the 2.7% error of an e4m3 rounding.
    exact = written_out(batch.x, torch.inf, torch.Tensor.double)
    assert mean_relative_error(call(layer, batch), exact) < (0.01 if unrounded else 0.06)
    loud = batch.x * 12  # Gate and up now span some 30 each way.
    clamped = written_out(loud, 10, torch.Tensor.double if unrounded else as_mxfp8)
    assert mean_relative_error(call(layer, batch, x=loud, swiglu_limit=10.0), clamped) < 0.02
    assert mean_relative_error(call(layer, batch, x=loud), clamped) > 1


def test_the_stand_ins_for_the_block_scaled_plans():
    layer, batch = exact_case(MoeSpec(2, 2, 128, 32), "mxfp4", 2, activation=CLAMP)
    expected = reference_moe(layer, batch)
    for plan in {plan.fallback() for plan in plans_of(layer, batch) if plan.block_scaled_mma}:
        assert_rows_match(run_poisoned(layer, batch, plan), expected, plan)


def test_every_route_to_one_expert():
    layer, batch = exact_case(MoeSpec(8, 2, 32, 32), "mxfp4", 65, activation=CLAMP)
    batch.topk_ids.fill_(5)
    expected = reference_moe(layer, batch)
    for plan in sorted_plans_of(layer, batch):
        assert_rows_match(run_poisoned(layer, batch, plan), expected, plan)


def test_scales_in_any_type_and_layout_give_equal_output():
    layer, batch = exact_case(MoeSpec(2, 1, 128, 128), "mxfp4", 1)
    expected = run_every_plan(layer, batch)
    unaligned = F.pad(layer.w2_scale, (1, 0), value=255)[..., 1:].view(torch.float8_e8m0fnu)
    transposed = layer.w13_scale.mT.contiguous().mT
    moved = dataclasses.replace(layer, w13_scale=transposed, w2_scale=unaligned)
    for name, actual in run_every_plan(moved, batch).items():
        assert actual.any() and torch.equal(actual, expected[name]), name


def test_zeros_give_no_nan():
    layer, batch = exact_case(MoeSpec(2, 2, 128, 32), "mxfp4", 2)
    batch.x[0], batch.x[1, :32] = 0, 0
    assert assert_every_plan_matches(layer, batch).any(dim=1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: {"block_shape": None}, r"block_shape is None; expected \(1, 32\) for MXFP4"),
        (lambda a: {"block_shape": (32, 32)}, r"block_shape is \(32, 32\); expected \(1, 32\)"),
        (lambda a: {"w13": a["w13"].view(FP8)}, "w13 has dtype .*; expected torch.uint8"),
        (lambda a: {"w2": a["w2"].view(torch.int8)}, "w2 has dtype torch.int8"),
        (lambda a: {"w2_scale": a["w2_scale"].float()}, "w2_scale has dtype torch.float32"),
        (lambda a: {"w13_scale": a["w13_scale"][..., :2]}, r"expected \[2, 128, 4\]"),
        (lambda a: {"w2": a["w2"][..., :24]}, "w2 has 48 columns; expected a multiple of 32"),
        (lambda a: {"w13": F.pad(a["w13"], (1, 0))[..., 1:]}, "w13 has a misaligned row"),
        (lambda a: {"a1_scale": a["topk_weights"][0]}, "a1_scale is given"),
    ],
)
def test_a_wrong_argument_is_named(spoil, message):
    layer, batch = exact_case(MoeSpec(2, 1, 128, 64), "mxfp4", 1)
    with pytest.raises((TypeError, ValueError), match=message):
        call(layer, batch, **spoil(arguments(layer, batch)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_weight_only_mxfp4_keeps_its_activations_on_every_plan(dtype):
    shape = MoeSpec(2, 2, 160, 96, MXFP4._replace(weight_only=True))
    layer, batch = normal_case(shape, "mxfp4", 3, dtype)
    rounded = reference_moe(dataclasses.replace(layer, format=MXFP4), batch)
    plans = plans_of(layer, batch)
    assert not any(plan.block_scaled_mma for plan in plans)
    for plan in plans if ON_GPU or dtype == torch.bfloat16 else plans[:1]:
        out = run_poisoned(layer, batch, plan)
        assert worst_row_error(out, reference_moe(layer, batch)) < 0.01, plan
        assert worst_row_error(out, rounded) > 0.02, plan


def test_flashinfers_layout_gives_the_same_bits_as_the_checkpoints():
    layer, batch = exact_case(MoeSpec(2, 2, 256, 384), "mxfp4", 2, activation=CLAMP)
    w13, w13_scale = (t.roll(384, 1) for t in (layer.w13, layer.w13_scale))
    scales = {
        name: from_swizzled(torch.stack([*map(swizzled, scale.cpu())]).to(DEVICE), len(scale[0]), 2)
        for name, scale in (("w13_scale", w13_scale), ("w2_scale", layer.w2_scale))
    }
    theirs = dataclasses.replace(layer, w13=w13, **scales, up_first=True)
    for plan in plans_of(layer, batch):
        assert torch.equal(*(run_poisoned(each, batch, plan) for each in (layer, theirs))), plan
