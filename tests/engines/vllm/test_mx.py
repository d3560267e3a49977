"""MXFP4 and MXFP8 checkpoints through vLLM's loaders, down to our kernels in the interpreter."""

import dataclasses
import inspect

import pytest
import torch
import triton
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmFP4Experts
from vllm.model_executor.layers.fused_moe.oracle.mxfp8 import select_mxfp8_moe_backend
from vllm.model_executor.layers.quantization.inc.schemes.inc_mxfp4_moe import INCMxfp4MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

from sm12x_plugin.autotune.synthetic import microscaled
from sm12x_plugin.checkpoint.model import describe
from sm12x_plugin.core.formats import MXFP4, MXFP8
from sm12x_plugin.engines.vllm import compat, server
from sm12x_plugin.engines.vllm.enable import current_options
from sm12x_plugin.engines.vllm.ops import moe as adapter
from sm12x_plugin.engines.vllm.standalone import experts_of, forward
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.op import execute
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.policy.options import Options
from tests.layers import assert_rows_match, exact_case, normal_case, worst_row_error
from tests.support.self_check import skipping_the_self_check
from tests.support.tunings import record
from tests.support.vllm_layers import load, moe_config, some_config

pytestmark = pytest.mark.usefixtures("worker")

CLAMP = Activation(limit=10.0)


@pytest.fixture(autouse=True)
def _asked_for(monkeypatch):
    """Whether vLLM has DeepGEMM depends on the machine."""
    monkeypatch.setenv("SM12X_PREFER", "moe")


def case(format="mxfp4", inner=64):
    return exact_case(MoeSpec(4, 2, 128, inner), format, 3, activation=CLAMP)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("v4-flash", "mxfp4"),
        ("mxfp8", "mxfp8"),
        pytest.param("compressed-mxfp4", "mxfp4", marks=pytest.mark.exhaustive),
        pytest.param("compressed-mxfp8", "mxfp8", marks=pytest.mark.exhaustive),
    ],
)
def test_a_loaded_checkpoint_is_served_byte_for_byte(name, format, log):
    whole, batch = case(format, inner=96)
    layer = load(whole, name)
    expected = reference_moe(whole, batch)
    assert_rows_match(forward(layer, batch), expected)
    unclamped = reference_moe(dataclasses.replace(whole, activation=Activation()), batch)
    assert worst_row_error(unclamped, expected) > 0.1
    first, *unpadded = log()
    assert f"{format.upper()} MoE (E=4, H=128, I=96) runs on" in first
    if name != "compressed-mxfp4":  # Only later releases round that one's sizes up.
        assert ["would pad the" in line for line in unpadded] == [True] * (format == "mxfp4")

    experts = experts_of(layer)
    held = [layer.w13_weight, layer.w2_weight, experts.w1_scale, experts.w2_scale]
    loaded = [whole.w13, whole.w2, whole.w13_scale, whole.w2_scale]
    for kept, tensor in zip(held, loaded, strict=True):
        assert torch.equal(kept.view(torch.uint8), tensor.view(torch.uint8))


@pytest.mark.parametrize(
    "expert_parallel", [pytest.param(False, marks=pytest.mark.exhaustive), True], ids=["tp", "ep"]
)
def test_two_ranks_of_v4_sum_to_the_whole_layer(expert_parallel):
    whole, batch = case()
    server = [load(whole, "v4-flash", 2, rank, 2, expert_parallel) for rank in range(2)]
    assert all(isinstance(experts_of(layer), adapter.Sm12xExperts) for layer in server)
    assert_rows_match(sum(forward(layer, batch) for layer in server), reference_moe(whole, batch))


def chosen(method=Mxfp4MoEMethod, **changes):
    with some_config(), skipping_the_self_check():
        return method(moe_config(**changes)).experts_cls.__name__


def autoround(moe):
    has_bits = "act_bits" in inspect.signature(INCMxfp4MoEMethod).parameters
    return INCMxfp4MoEMethod(moe, **({"act_bits": 4} if has_bits else {}))


def test_autorounds_method_is_taken_too(monkeypatch):
    assert chosen(autoround) == "Sm12xExperts"
    monkeypatch.setenv("SM12X_PLUGIN", "0")
    assert chosen(autoround) == "MarlinExperts"


class OwnChoice(Mxfp4MoEMethod):
    def __init__(self, moe):
        super().__init__(moe)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(has_bias=True), "bias"),
        (dict(inner=80), "is 80, which splits a group of 32"),
        (dict(moe_backend="marlin"), "--moe-backend marlin was asked for"),
        (dict(is_lora_enabled=True), "LoRA"),
        (dict(method=OwnChoice), "OwnChoice.__init__ has the last word"),
    ],
)
def test_what_we_cannot_run_stays_with_vllm(changes, reason, log):
    assert chosen(**changes) != "Sm12xExperts"
    assert [reason in line for line in log()] == [True]


@pytest.mark.parametrize(("version", "taken"), [("3.7.1", False), ("3.8.0", True)])
def test_marlin_stays_where_triton_lacks_the_block_scaled_mma(version, taken, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    on_sm121 = dict(method=autoround, device="cuda:1")
    assert chosen(**on_sm121) == "Sm12xExperts"
    monkeypatch.delenv("SM12X_PREFER")
    assert chosen(**on_sm121) == ("Sm12xExperts" if taken else "MarlinExperts")


def test_a_strict_scheme_keeps_16_bit_activations(monkeypatch, log):
    monkeypatch.setattr(envs, "VLLM_STRICT_QUANT_SCHEME", True, raising=False)
    assert chosen() != "Sm12xExperts"
    assert ["VLLM_STRICT_QUANT_SCHEME" in line for line in log()] == [True]
    if "activation_key" in inspect.signature(Mxfp4MoEMethod).parameters:
        assert chosen(lambda moe: Mxfp4MoEMethod(moe, kMxfp8Dynamic)) == "Sm12xExperts"


def test_settings_that_came_in_the_config_outlast_it(monkeypatch):
    """vLLM checks the class again when it reloads weights, perhaps with no config current."""
    monkeypatch.setenv("SM12X_PLUGIN", "0")
    carried = VllmConfig(additional_config={"sm12x": {"ops": ["moe"], "prefer": ["moe"]}})
    with set_current_vllm_config(carried):
        assert current_options() == Options(False, ("moe",), prefer=("moe",))
    assert current_options() == Options(False, ("moe",), prefer=("moe",))
    with set_current_vllm_config(VllmConfig()):
        assert current_options() is None


def test_another_variant_stands_in_for_one_that_fails_the_self_check(monkeypatch, log):
    def faulty_card(layer, batch, out, plan, memory=None):
        return execute(layer, batch, out, plan, memory).mul_(2 if plan.decode else 1)

    monkeypatch.setattr(moe_op, "execute", faulty_card)
    whole, batch = case()
    one = batch._make(tensor[:1] for tensor in batch)
    assert_rows_match(forward(load(whole, "v4-flash"), one), reference_moe(whole, one))
    assert "decode-early: error 1" in log()[0] and "prefill-16 takes its batches" in log()[0]


def test_if_no_variant_passes_the_layer_is_never_claimed(monkeypatch, log):
    monkeypatch.setattr(moe_op, "execute", lambda layer, batch, out, *_: out.zero_())
    with some_config():
        method = Mxfp4MoEMethod(moe_config(4, 2, 128, 128))
    assert method.experts_cls is not adapter.Sm12xExperts
    assert [
        "own kernel runs this MXFP4 MoE layer: SELF-CHECK FAILED" in line for line in log()
    ] == [True]


@pytest.mark.parametrize(("ratio", "taken"), [(0.5, True), (2, False)])
def test_a_measurement_decides_against_a_kernel_with_its_own_layout(
    ratio, taken, cache, monkeypatch
):
    monkeypatch.setattr(DeepGemmFP4Experts, "_supports_current_device", lambda: False)
    monkeypatch.delenv("SM12X_PREFER")
    monkeypatch.setenv("SM12X_OPS", "none")
    theirs = compat.ENGINE.identify(chosen(), "auto")
    monkeypatch.delenv("SM12X_OPS")
    record(MoeSpec(256, 8, 7168, 2048, MXFP4), theirs, (ratio, ratio))
    cache()
    assert (chosen() == "Sm12xExperts") is taken


@pytest.mark.exhaustive
def test_a_bias_attached_after_selection_is_an_error():
    whole, batch = case()
    layer = load(whole, "v4-flash")
    experts_of(layer).quant_config._w2.bias = torch.ones(4, 128)
    with pytest.raises(RuntimeError, match="w2_bias"):
        forward(layer, batch)


def test_a_weight_only_checkpoint_keeps_its_activations_in_16_bits(monkeypatch):
    monkeypatch.delenv("SM12X_PREFER")
    shape = MoeSpec(4, 2, 128, 64, MXFP4._replace(weight_only=True))
    whole, batch = normal_case(shape, "mxfp4", 3)
    layer = load(whole, "compressed-mxfp4-weights")
    assert type(experts_of(layer)).__name__ == "Sm12xWeightOnlyExperts"
    actual, rounding = forward(layer, batch), dataclasses.replace(whole, format=MXFP4)
    assert worst_row_error(actual, reference_moe(whole, batch)) < 0.005
    assert worst_row_error(actual, reference_moe(rounding, batch)) > 0.02


def test_weight_only_mxfp8_is_left_to_vllm(monkeypatch, log):
    monkeypatch.setattr(server, "current_model", lambda: describe(weight_only))
    weight_only = {"model_type": "x", "quantization_config": microscaled(MXFP8, weight_only=True)}
    with some_config():
        experts = select_mxfp8_moe_backend(moe_config())[1]
    assert not experts.__name__.startswith("Sm12x") and "weight-only" in log()[0]


@pytest.mark.parametrize("backend", ["b12x", "flashinfer_cutlass"])
def test_a_kernel_that_sums_with_atomics_is_never_chosen_unasked(backend, cache, monkeypatch):
    monkeypatch.delenv("SM12X_PREFER")
    monkeypatch.setattr(DeepGemmFP4Experts, "_supports_current_device", lambda: False)
    spec = MoeSpec(256, 8, 7168, 2048, MXFP4)
    record(spec, compat.ENGINE.identify("marlin", "auto"), (0.5, 0.5))
    record(spec, compat.ENGINE.identify(backend, backend), (4, 4))
    cache()
    assert chosen() == "Sm12xExperts"
