"""`mx_linear`: weights of four and six bits."""

import pytest
import torch
import torch.nn.functional as F

from sm12x_plugin import mx_linear
from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.core.formats import NVFP4, PACKED_FORMATS
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.linear.op import LinearOp
from sm12x_plugin.ops.linear.plan import Plan, schedule
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.device import describe
from sm12x_plugin.runtime.dtypes import FP8, from_swizzled
from sm12x_plugin.runtime.schedules import plan_at
from tests.layers import DEVICE, assert_rows_match, mean_relative_error
from tests.ops.linear.test_mx import SPLITS, on_each_mma
from tests.support import linears
from tests.support.linears import every_plan, exact_call, normal_call, run_poisoned, swizzled
from tests.support.tiers import tiered

BF16 = torch.bfloat16
# The positive codes in order, from the OCP Microscaling Formats specification.
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
SIZES = {
    "nvfp4": _E2M1,
    "mxfp4": _E2M1,
    "mxfp6_e2m3": [n / 8 for n in (*range(16), *range(16, 32, 2), *range(32, 64, 4))],
    "mxfp6_e3m2": [n / 16 for n in (0, 1, 2, 3, *(m << e for e in range(7) for m in (4, 5, 6, 7)))],
}
TILE = Plan(64, 64, 128, 4, 3)


def packed(codes, bits):
    rows = (sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist())
    size = codes.shape[1] * bits // 8
    return torch.tensor([[*row.to_bytes(size, "little")] for row in rows], device=DEVICE).byte()


def arguments(call):
    return {k: v for k, v in linears.arguments(call).items() if k not in ("bias", "row_scale")}


@pytest.mark.parametrize("name", PACKED_FORMATS)
def test_every_code_in_every_place(name):
    format, index = PACKED_FORMATS[name], torch.arange(64, device=DEVICE)
    codes = (index[:, None] + 5 * index + index // 16) % 2**format.bits
    values = torch.tensor([sign * size for sign in (1, -1) for size in SIZES[name]], device=DEVICE)
    ones = torch.ones(1, 64, 64 // format.group, device=DEVICE)
    scale = ones.to(FP8 if format.is_nvfp4 else torch.float8_e8m0fnu)
    # 6 is exact as an FP8 and as an FP4 activation, under any scale that either would choose.
    x = 6 * torch.eye(64, dtype=BF16, device=DEVICE)[:, None]
    call = LinearArgs(x, packed(codes, format.bits)[None], scale, format)
    call = call._replace(global_scale=ones[0, 0, 0] if format.is_nvfp4 else None)
    expected = 6 * values[codes].T[:, None]
    assert torch.equal(reference_linear(call, BF16).float(), expected)
    for plan in on_each_mma([TILE], format):
        assert torch.equal(run_poisoned(call, plan).float(), expected), plan


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_every_nvfp4_scale_with_every_code(dtype):
    codes = torch.arange(16, device=DEVICE).repeat(128, 1)
    scale = torch.arange(128, device=DEVICE).byte().view(FP8)[:, None]
    x, half = torch.eye(16, dtype=dtype, device=DEVICE), torch.tensor([0.5], device=DEVICE)
    out = mx_linear(x, packed(codes, 4), scale, weight_format="nvfp4", global_scale=half)
    values = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=DEVICE)
    assert torch.equal(out[:, :127].float(), (values * scale.float() / 2).T[:, :127])
    assert out[:, 127].isnan().all()


@pytest.mark.parametrize("name", PACKED_FORMATS)
@pytest.mark.parametrize("size", tiered([(33, 416), (72, 384), (1, 32), (24, 2688)], [(33, 416)]))
def test_every_plan(name, size):
    n, k = size
    shape = LinearSpec(n, k - 16 * (name == "nvfp4" and n == 33), PACKED_FORMATS[name])
    call = exact_call(shape, 3)
    for plan in on_each_mma([*every_plan(shape), *SPLITS], shape.format):
        expected = reference_linear(call, BF16, plan.block_scaled_mma)
        assert_rows_match(run_poisoned(call, plan), expected, plan)


@pytest.mark.parametrize("name", PACKED_FORMATS)
def test_the_public_call(name):
    call = normal_call(LinearSpec(96, 256, PACKED_FORMATS[name]), 6, torch.float16)
    given, bias, row_scale = arguments(call), call.x[0, 0, :96], call.x[:, 0, 0].float()
    plain = mx_linear(**given, bias=bias)
    expected = reference_linear(call._replace(bias=bias), torch.float16)[:, 0]
    assert mean_relative_error(plain, expected) < 0.001 and 1 < plain.std() < 2
    x = given.pop("x").clone().view(2, 3, 256)
    out = mx_linear(x, **given, bias=bias, row_scale=row_scale, out=x[..., :96])
    assert torch.equal(out.flatten(0, 1), (plain * row_scale[:, None]).half())
    assert mx_linear(x[:0], **given).shape == (0, 3, 96)


@pytest.mark.parametrize(
    ("name", "plan"),
    [(n, plan) for n in ("nvfp4", "mxfp6_e3m2") for plan in on_each_mma([TILE], PACKED_FORMATS[n])],
    ids=str,
)
def test_zeros_give_no_nan_and_a_nan_stays_in_its_row(name, plan):
    call = exact_call(LinearSpec(64, 256, PACKED_FORMATS[name]), 5)
    call.x[0], call.x[1, :, 32:64] = 0, 0
    clean = run_poisoned(call, plan)
    assert not clean[0].any() and clean.isfinite().all()
    call.x[2, 0, 200], call.x[4, 0, 7] = torch.nan, torch.inf
    spoilt = run_poisoned(call, plan)
    assert not spoilt[[2, 4]].isfinite().any()
    assert torch.equal(spoilt[[0, 1, 3]], clean[[0, 1, 3]])


def test_cutlasss_swizzled_scales_are_read_in_place():
    call = exact_call(LinearSpec(168, 288, NVFP4), 3)
    scale = from_swizzled(swizzled(call.weight_scale[0].view(torch.uint8)), 168)
    theirs = call._replace(weight_scale=scale[None])
    for plan in on_each_mma(SPLITS, NVFP4):
        expected = reference_linear(call, BF16, plan.block_scaled_mma)
        assert_rows_match(run_poisoned(theirs, plan), expected, plan)
    assert self_check(LinearOp(theirs, BF16), DEVICE, SPLITS[:1]).passed


def test_only_large_batches_of_a_w4a4_layer_get_four_bit_activations():
    spec, card = LinearSpec(7168, 2048, NVFP4), describe((12, 0), 188, "3.8")
    plans = [plan_at(schedule(spec, card), tokens) for tokens in (1, 64, 65, 8192)]
    assert [plan.block_scaled_mma for plan in plans] == [False, False, True, True]
    weight_only = spec._replace(format=NVFP4._replace(weight_only=True))
    assert not any(plan.block_scaled_mma for _, plan in schedule(weight_only, card))
    assert not plans[-1].is_sound(weight_only, card, 8192)


def test_one_full_graph_serves_every_batch_size(tracing):
    def layer(given):
        first = mx_linear(**given)
        return first, mx_linear(**given, out=torch.empty_like(first))

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (5, 9):
        given = arguments(exact_call(LinearSpec(40, 128, NVFP4), tokens))
        torch._dynamo.mark_dynamic(given["x"], 0)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert all(map(torch.equal, compiled(given), layer(given)))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("nvfp4", lambda a: {"weight_format": "int4"}, "weight_format is 'int4'; expected one of"),
        ("nvfp4", lambda a: {"global_scale": None}, "global_scale is a NoneType"),
        ("nvfp4", lambda a: {"global_scale": a["x"][0].float()}, "global_scale has shape"),
        ("nvfp4", lambda a: {"weight_scale": a["weight_scale"].float()}, "weight_scale has dtype"),
        ("nvfp4", lambda a: {"x": a["x"].to(FP8)}, "x has dtype torch.float8_e4m3fn"),
        ("nvfp4", lambda a: {"x": a["x"][:, :64]}, r"x has shape \[2, 64\]; expected \[..., 128\]"),
        ("mxfp4", lambda a: {"global_scale": a["x"][0, 0].float()}, "global_scale is given"),
        ("mxfp4", lambda a: {"weight": a["weight"][None]}, "weight has shape"),
        ("mxfp4", lambda a: {"weight": F.pad(a["weight"], (1, 0))[:, 1:]}, "weight has a misalig"),
        ("mxfp4", lambda a: {"weight_format": "mxfp6_e2m3"}, "weight has 85 columns; expected a"),
        ("mxfp6_e2m3", lambda a: {"weight": a["weight"].view(FP8)}, "weight has dtype"),
        ("mxfp6_e2m3", lambda a: {"weight_scale": a["weight_scale"][:, :3]}, r"expected \[32, 4\]"),
    ],
)
def test_a_wrong_argument_is_named(name, spoil, message):
    given = arguments(exact_call(LinearSpec(32, 128, PACKED_FORMATS[name]), 2))
    with pytest.raises(ValueError, match=message):
        mx_linear(**given | spoil(given))
