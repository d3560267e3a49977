"""SGLang's MoeRunner, down to our kernels in the interpreter."""

import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F

from sm12x_plugin.autotune import experts as shared
from sm12x_plugin.engines.sglang import hooks, standalone
from sm12x_plugin.engines.sglang.ops import moe as adapter
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.op import execute
from sm12x_plugin.ops.moe.reference import _activate, reference_moe
from sm12x_plugin.ops.moe.spec import SILU_THEN_CLAMP, Activation, MoeSpec
from tests.engines.sglang.conftest import ReachedStockError
from tests.layers import (
    FP8_FORMATS,
    assert_rows_match,
    exact_case,
    mean_relative_error,
    worst_row_error,
)
from tests.support.tiers import tiered

SHAPE = MoeSpec(4, 2, 128, 32)


@pytest.fixture
def run(stock):
    from tests.support.sglang_layers import runner_for

    def through_the_runner(layer, batch, **changes):
        runner = runner_for(layer, batch.topk_ids.shape[1], **changes)
        return runner(batch._replace(x=batch.x.clone()))

    return through_the_runner


def assert_both_paths_match(run, layer, batch, expect, **changes):
    for tokens in (1, len(batch.x)):
        part = batch._make(tensor[:tokens] for tensor in batch)
        assert_rows_match(run(layer, part, **changes), expect(part))


def test_the_hook_went_through_sglangs_registry(stock):
    from sglang.srt.plugins.hook_registry import HookRegistry

    assert hooks.FUSED_EXPERTS.target.replace(":", ".") in HookRegistry._patched


def test_installed_but_not_enabled_changes_nothing(run, log):
    with pytest.raises(ReachedStockError):
        run(*exact_case(SHAPE, "block", 3))
    assert log() == []


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_each_format(enabled, run, log, format):
    layer, batch = exact_case(SHAPE, format, 5)
    assert_both_paths_match(run, layer, batch, lambda part: reference_moe(layer, part))
    assert ["passed for decode-early, grouped-8, prefill" in line for line in log()] == [True]


@pytest.mark.parametrize("inplace", [True, False])
def test_in_place_or_not(enabled, stock, inplace):
    from tests.support.sglang_layers import runner_for

    layer, batch = exact_case(SHAPE, "block", 3)
    before, expected = batch.x.clone(), reference_moe(layer, batch)
    output = runner_for(layer, 2, inplace=inplace)(batch)
    assert_rows_match(output, expected)
    assert torch.equal(batch.x, output if inplace else before)


def test_the_routed_scaling_factor(enabled, run):
    layer, batch = exact_case(SHAPE, "block", 3)
    expect = lambda part: reference_moe(layer, part) * 2.5  # noqa: E731
    assert_both_paths_match(run, layer, batch, expect, routed_scaling_factor=2.5)


@pytest.mark.parametrize("keep_weight", tiered([False, True], always=[False], newest=[True]))
def test_no_combine_gives_each_route_without_the_factor(enabled, run, keep_weight):
    layer, batch = exact_case(SHAPE, "block", 3)
    batch.topk_ids[1, 0] = -1
    weights = batch.topk_weights if keep_weight else torch.ones_like(batch.topk_weights)
    slots = [batch._make((batch.x, weights[:, [n]], batch.topk_ids[:, [n]])) for n in range(2)]
    expected = torch.stack([reference_moe(layer, slot) for slot in slots], dim=1)
    changes = dict(no_combine=True, inplace=False, routed_scaling_factor=2.5)
    changes |= {"no_combine_keep_router_weight": True} if keep_weight else {}
    assert_rows_match(run(layer, batch, **changes), expected)


def test_a_fused_shared_expert_is_one_more_column(enabled, run):
    layer, batch = exact_case(MoeSpec(5, 3, 128, 32), "block", 3)
    batch.topk_ids[:, -1], batch.topk_weights[:, -1] = 4, 1 / 2.5
    routed = reference_moe(layer, batch._make((batch.x, *(t[:, :2] for t in batch[1:]))))
    shared = reference_moe(layer, batch._make((batch.x, None, batch.topk_ids[:, 2:])))
    actual = run(layer, batch, num_fused_shared_experts=1, routed_scaling_factor=2.5)
    assert_rows_match(actual, routed * 2.5 + shared)


@pytest.mark.parametrize("experts", [4, 8], ids=["filter_expert off", "expert parallel"])
def test_ids_are_local_and_minus_one_adds_nothing(enabled, run, experts):
    layer, batch = exact_case(SHAPE, "block", 3)
    batch.topk_ids[0, 1] = batch.topk_ids[2] = -1
    expect = lambda part: reference_moe(layer, part)  # noqa: E731
    assert_both_paths_match(run, layer, batch, expect, num_experts=experts)
    assert not run(layer, batch, num_experts=experts)[2].any()


def test_a_router_weight_on_the_input_scales_gate_and_up(enabled, run):
    layer, batch = exact_case(SHAPE, "block", 3)
    batch.topk_weights[:] = torch.tensor([0.5, 0.125])

    def expect(part):
        x, weights, ids = part
        slots = (part._make((x * weights[0, n].item(), None, ids[:, [n]])) for n in range(2))
        return sum(reference_moe(layer, slot) for slot in slots)

    assert_both_paths_match(run, layer, batch, expect, apply_router_weight_on_input=True)
    assert worst_row_error(expect(batch), reference_moe(layer, batch)) > 0.2


@pytest.mark.parametrize(
    ("changes", "activation"),
    [
        (dict(swiglu_limit=1.0), Activation(limit=1.0)),
        (dict(gemm1_clamp_limit=1.0), Activation(SILU_THEN_CLAMP, 1.0)),
        (
            dict(gemm1_alpha=1.702, gemm1_clamp_limit=7.0, gate_up_interleaved=False),
            Activation("silu", 7.0, 1.702, 1.0),
        ),
        (dict(activation="gelu"), Activation("gelu")),
        (dict(activation="silu_rounded"), Activation()),
    ],
    ids=["clamp, then silu", "silu, then clamp", "alpha", "gelu", "silu_rounded"],
)
def test_activations(enabled, run, changes, activation):
    layer, batch = exact_case(SHAPE, "channel", 3)
    meant = dataclasses.replace(layer, activation=activation)
    assert_both_paths_match(run, layer, batch, lambda part: reference_moe(meant, part), **changes)


def test_the_reference_clamps_as_sglangs_own_formulas_do(stock):
    gate_up = torch.linspace(-30, 30, 4096).view(-1, 16)[:, torch.randperm(16)]
    gate, up = gate_up.roll(100, 0).chunk(2, dim=1)[0], gate_up.chunk(2, dim=1)[1]
    gate_up = torch.cat([gate, up], dim=1)
    for activation, expected in {
        Activation(SILU_THEN_CLAMP, 2.0): inspect.unwrap(stock._swiglu_silu_clamp_mul)(
            gate_up, 2.0
        ),
        Activation(limit=2.0): F.silu(gate.clamp(max=2)) * up.clamp(-2, 2),
        Activation("silu", 7.0, 1.702, 1.0): inspect.unwrap(
            stock.swiglu_no_interleaved_with_alpha_and_limit
        )(gate_up, 1.702, 7.0),
    }.items():
        torch.testing.assert_close(_activate(gate_up, activation), expected)


@pytest.mark.newest
def test_ranks_whose_shards_split_a_block_sum_to_the_whole_layer(enabled, stock, log):
    from tests.support.sglang_layers import load

    whole, batch = exact_case(MoeSpec(4, 2, 128, 384), "block", 3)
    ranks = [load(whole, "block", rank=rank, ranks=2) for rank in range(2)]
    assert ranks[0].w13_weight_scale_inv.shape == (4, 6, 1)
    output = sum(standalone.forward(module, batch) for module in ranks)
    # Each rank quantizes its activations in groups of 64, and the whole layer in groups of 128.
    assert mean_relative_error(output, reference_moe(whole, batch)) < 0.04
    assert ["I=192" in line and "self-check passed" in line for line in log()] == [True]


def test_under_expert_parallelism_the_planner_counts_every_ranks_experts(enabled, run, monkeypatch):
    from sglang.srt.runtime_context import get_parallel

    shapes = []
    monkeypatch.setattr(
        adapter, "try_experts", lambda server, layer, *_, **__: not shapes.append(layer.spec(2))
    )
    layer, batch = exact_case(SHAPE, "block", 3)
    ranks = {"tp_size": 8, "attn_tp_size": 8, "moe_ep_size": 8, "moe_tp_size": 1}
    with get_parallel().override(**ranks):
        run(layer, batch, num_experts=32)
    run(layer, batch)
    assert [shape.global_experts for shape in shapes] == [32, None]


def test_an_empty_batch(enabled, run):
    layer, batch = exact_case(SHAPE, "block", 1)
    assert run(layer, batch._make(tensor[:0] for tensor in batch)).shape == (0, 128)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(quant=dict(b2=torch.ones(4, 128))), "b2"),
        (dict(quant=dict(use_fp8_w8a8=False)), "not FP8"),
        (dict(quant=dict(block_shape=[128, 16])), "block_shape"),
        (dict(is_gated=False), "is_gated=False"),
        (dict(activation="situ"), "situ"),
        (dict(gemm1_alpha=1.702, gemm1_clamp_limit=7.0), "interleaved"),
        (dict(gemm1_clamp_limit=7.0, swiglu_limit=10.0), "mix of limits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_declined_layer_goes_to_sglang_with_one_line(enabled, run, log, changes, reason):
    for _ in range(2):
        with pytest.raises(ReachedStockError):
            run(*exact_case(SHAPE, "block", 3), **changes)
    assert [reason in line for line in log()] == [True]


def test_an_argument_from_a_later_sglang_is_declined_unless_at_its_default(enabled, stock, log):
    signature = inspect.signature(stock.fused_experts_impl)
    novel = inspect.Parameter("novel", inspect.Parameter.KEYWORD_ONLY, default=1)

    def later(*args, **kwargs):
        raise ReachedStockError

    later.__signature__ = signature.replace(parameters=[*signature.parameters.values(), novel])
    layer, (x, weights, ids) = exact_case(SHAPE, "tensor", 1)
    call = later, x, layer.w13, layer.w2, weights, ids
    named = dict(use_fp8_w8a8=True, w1_scale=layer.w13_scale, w2_scale=layer.w2_scale)
    assert isinstance(adapter.fused_experts(*call, **named, novel=1), torch.Tensor)
    with pytest.raises(ReachedStockError):
        adapter.fused_experts(*call, **named, novel=2)
    assert "novel=2" in log()[-1]


def test_deterministic_inference_is_left_to_sglang(enabled, run, log, monkeypatch):
    from sglang.srt.batch_invariant_ops import batch_invariant_ops

    monkeypatch.setattr(batch_invariant_ops, "_batch_invariant_MODE", True)
    with pytest.raises(ReachedStockError):
        run(*exact_case(SHAPE, "block", 3))
    assert "deterministic" in log()[0]


@pytest.mark.parametrize(
    ("card", "force", "taken"), [("9.0", "0", False), ("9.0", "1", True), ("8.6", "1", False)]
)
def test_other_cards_need_force_and_fp8(enabled, run, log, monkeypatch, card, force, taken):
    monkeypatch.setenv("FAKE_CARD", card)
    monkeypatch.setenv("SM12X_FORCE", force)
    layer, batch = exact_case(SHAPE, "tensor", 1)
    if taken:
        assert_rows_match(run(layer, batch), reference_moe(layer, batch))
    else:
        with pytest.raises(ReachedStockError):
            run(layer, batch)
        assert f"capability {card}" in log()[0]


def test_a_variant_that_fails_the_self_check_never_serves(enabled, run, log, monkeypatch):
    def faulty_card(layer, batch, out, plan, memory=None):
        return execute(layer, batch, out, plan, memory).mul_(2 if plan.decode else 1)

    monkeypatch.setattr(moe_op, "execute", faulty_card)
    monkeypatch.setattr(shared, "_size_workspace", lambda *_: None)  # It needs the card.
    layer, batch = exact_case(SHAPE, "block", 3)
    assert_rows_match(run(layer, batch), reference_moe(layer, batch))
    with pytest.raises(ReachedStockError):
        run(layer, batch._make(tensor[:1] for tensor in batch))
    assert "SELF-CHECK FAILED" in log()[0]


def test_nothing_is_validated_or_chosen_again(enabled, run, monkeypatch):
    layer, batch = exact_case(SHAPE, "block", 3)
    run(layer, batch)
    monkeypatch.setattr(adapter, "_settings_of", None)
    monkeypatch.setattr(adapter.SERVER, "decide", None)
    monkeypatch.setattr(shared, "validate", None)
    assert_both_paths_match(run, layer, batch, lambda part: reference_moe(layer, part))
