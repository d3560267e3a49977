"""MXFP4 and MXFP8 checkpoints through SGLang's loaders, down to our kernels in the interpreter."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.engines.sglang import compat, server, standalone
from sm12x_plugin.engines.sglang.standalone import forward
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.layers import assert_rows_match, exact_case

FORMATS = {"v4-flash": "mxfp4", "mxfp8": "mxfp8"}


@pytest.fixture
def layers(enabled, stock):
    from tests.support import sglang_layers

    return sglang_layers


def case(name="v4-flash", inner=128):
    return exact_case(
        MoeSpec(4, 2, 128, inner), FORMATS[name], 3, activation=Activation(limit=10.0)
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_loaded_checkpoint_is_served_in_its_own_size(layers, name, log):
    whole, batch = case(name)
    layer = layers.load(whole, name, routed_scaling_factor=1.5)
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    expected = reference_moe(dataclasses.replace(whole, output_scale=1.5), batch)
    assert_rows_match(forward(layer, batch), expected)
    assert [f"{FORMATS[name].upper()} MoE (E=4" in line for line in log()] == [True]
    stored = whole.w13, whole.w2, whole.w13_scale, whole.w2_scale
    assert sum(held.nbytes for held in layer.parameters()) == sum(t.numel() for t in stored)


@pytest.mark.newest
@pytest.mark.parametrize("name", FORMATS)
def test_two_ranks_sum_to_the_whole_layer(layers, name):
    whole, batch = case(name, inner=256)
    ranks = [layers.load(whole, name, rank=rank, ranks=2) for rank in range(2)]
    assert_rows_match(sum(forward(r, batch) for r in ranks), reference_moe(whole, batch))


def test_not_enabled_the_layers_load_as_they_did(layers, monkeypatch, log):
    monkeypatch.setenv("SM12X_PLUGIN", "0")
    assert layers.load(case()[0], "v4-flash").w2_weight_scale_inv.dtype == torch.float32
    with pytest.raises(RuntimeError, match="requires SM100"):
        layers.load(case("mxfp8")[0], "mxfp8")
    assert log() == []


def test_a_layer_that_we_cannot_run_is_left_before_it_loads(layers, log):
    layer = layers.load(case()[0], "v4-flash", activation="situ")
    assert layer.w2_weight_scale_inv.dtype == torch.float32
    assert ["activation is 'situ'" in line for line in log()] == [True]


def test_sglangs_kernel_never_gets_weights_that_it_cannot_read(layers, monkeypatch):
    whole, batch = case()
    layer = layers.load(whole, "v4-flash")
    with monkeypatch.context() as patch:
        patch.setattr(server.SERVER, "why_unsupported", lambda: "deterministic inference is on")
        with pytest.raises(RuntimeError, match=r"deterministic inference is on.*SM12X_OPS=linear"):
            forward(layer, batch)


def test_a_failed_self_check_stops_the_start_before_any_weights_load(layers, monkeypatch):
    monkeypatch.setattr(standalone, "expert_tensors", lambda *_: pytest.fail("weights loaded"))
    monkeypatch.setattr(moe_op, "execute", lambda layer, batch, out, *_: out.zero_())
    with pytest.raises(RuntimeError, match="SELF-CHECK FAILED"):
        layers.load(case()[0], "v4-flash")


@pytest.mark.parametrize(
    ("name", "answer", "reason"),
    [
        ("is_symmetric_memory_enabled", True, "symmetric memory"),
        ("is_batch_invariant_mode_enabled", True, "deterministic"),
        ("get_lora", SimpleNamespace(enable_lora=True), "LoRA"),
    ],
)
def test_what_would_fail_at_the_first_call_is_declined_as_the_layer_is_built(
    layers, monkeypatch, log, name, answer, reason
):
    monkeypatch.setitem(vars(compat), name, lambda: answer)
    assert not layers.load(case()[0], "v4-flash").quant_method.on_sm12x_kernels
    assert [reason in line for line in log()] == [True]
