"""Which experts class vLLM's own selection ends on, and what the log says of it."""

import dataclasses

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform

from sm12x_plugin.engines.vllm.ops import moe
from tests.engines.vllm.conftest import CARDS
from tests.support.vllm_layers import KEYS, chosen

OURS = "Sm12xExperts"


def card(capability):
    return f"cuda:{CARDS.index(capability)}"


def blocks(rows, columns):
    weights = keys.create_fp8_quant_key(static=True, group_shape=keys.GroupShape(rows, columns))
    return weights, keys.kFp8Dynamic128Sym


@pytest.mark.parametrize("format", KEYS)
def test_installed_but_not_enabled_changes_nothing(format, monkeypatch, log):
    monkeypatch.setenv("SM12X_FORCE", "1")
    assert chosen(format) != OURS
    assert log() == []


@pytest.mark.parametrize("capability", ["12.0", "12.1"])
@pytest.mark.parametrize(
    "format",
    [*KEYS, blocks(64, 64), blocks(32, 32), (keys.kFp8StaticTensorSym, keys.kFp8DynamicTokenSym)],
    ids=[*KEYS, "blocks of 64", "blocks of 32", "tensor x token"],
)
def test_takes_every_format_on_sm12x(enabled, format, capability):
    assert chosen(format, device=card(capability)) == OURS


@pytest.mark.parametrize(
    "parallel",
    [
        dict(tp_size=8),
        dict(ep_size=8, use_ep=True),
        dict(ep_size=2, dp_size=2, use_ep=True, all2all_backend="allgather_reducescatter"),
    ],
    ids=["tp", "ep", "dp and ep"],
)
def test_takes_parallel_layers(enabled, parallel):
    assert chosen(parallel=parallel) == OURS


@pytest.mark.parametrize(
    ("capability", "force", "taken"),
    [(c, False, False) for c in ("8.6", "8.9", "9.0", "10.0")]
    + [(c, True, c != "8.6") for c in ("8.6", "8.9", "9.0", "10.0")],
)
def test_other_cards_need_force_and_fp8(enabled, monkeypatch, log, capability, force, taken):
    monkeypatch.setenv("SM12X_FORCE", str(int(force)))
    assert (chosen(device=card(capability)) == OURS) is taken
    assert [f"capability {capability}" in line for line in log()] == ([] if taken else [True])


@pytest.mark.parametrize("order", [[(12, 0), (8, 6)], [(8, 6), (12, 0)]])
def test_a_worker_goes_by_its_own_cuda_device(enabled, monkeypatch, order):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for own in order:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=None, own=own: own)
        assert (chosen("channel", device="cuda") == OURS) is (own == (12, 0))


def test_sm12x_ops_can_leave_the_experts_to_vllm(enabled, monkeypatch, log):
    monkeypatch.setenv("SM12X_OPS", "linear")
    assert chosen() != OURS and "SM12X_OPS leaves out moe" in log()[0]


def test_an_explicit_backend_wins(enabled):
    assert chosen(moe_backend="triton") == "TritonExperts"
    assert chosen(moe_backend="marlin") == "MarlinExperts"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(is_lora_enabled=True), "LoRA"),
        (dict(has_bias=True), "bias"),
        (dict(in_dtype=torch.float32), "torch.float32"),
        (dict(activation=MoEActivation.SWIGLUOAI), "swigluoai activation"),
        (dict(activation=MoEActivation.RELU2_NO_MUL), "relu2_no_mul"),
        (dict(activation=MoEActivation.GELU, swiglu_limit=7.0), "swiglu_limit"),
        (dict(activation_situ_beta=2.0), "activation_situ_beta"),
        (dict(hidden=65536 * 2), "hidden size"),
        (dict(format=blocks(256, 256)), "quantization scheme"),
        (dict(format=(keys.kFp8StaticChannelSym, None)), "quantization scheme"),
        (
            dict(parallel=dict(dp_size=2, use_ep=True, all2all_backend="deepep_low_latency")),
            "parallel config",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_declined_layer_gets_vllms_own_choice_and_one_line(monkeypatch, log, changes, reason):
    stock = chosen(**changes)
    monkeypatch.setenv("SM12X_PLUGIN", "1")
    assert chosen(**changes) == chosen(**changes) == stock
    assert [reason in line for line in log()] == [True]


def test_batch_invariance_is_left_to_vllm(enabled, monkeypatch, log):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert chosen("channel") != OURS
    assert "batch invariance" in log()[0]


def test_an_activation_parameter_from_a_later_vllm_is_declined():
    later = dataclasses.make_dataclass(
        "Later", [("gamma", float, 1.0)], bases=(ApplyMoEActivationConfig,), frozen=True
    )
    assert moe.activation_of(MoEActivation.SILU, later()).name == "silu"
    with pytest.raises(ValueError, match="gamma"):
        moe.activation_of(MoEActivation.SILU, later(gamma=2.0))


def test_deep_gemm_switched_off_does_not_matter(enabled, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    assert chosen() == OURS


def test_deep_gemm_switched_on_wins_only_before_0_35(enabled, monkeypatch, log):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    if hasattr(type(current_platform), "get_moe_backends"):
        assert chosen() == OURS
    else:
        with pytest.raises(ValueError, match="DEEPGEMM"):
            chosen("channel")
        assert "VLLM_USE_DEEP_GEMM=1" in log()[0]
