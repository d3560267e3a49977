"""vLLM's layers in the race. The clock is made up, and so are the binaries that need a card."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.b12x import B12xExperts
from vllm.model_executor.layers.fused_moe.experts import deep_gemm_moe
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEKernel,
    FusedMoEKernelModularImpl,
)
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils import deep_gemm
from vllm.v1.worker import workspace

from sm12x_plugin.autotune.bind import _Binding
from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import MXFP4
from sm12x_plugin.engines.vllm import server, standalone
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.layers import assert_rows_match, exact_case
from tests.measuring import fake_race
from tests.support.models import packing
from tests.support.self_check import skipping_the_self_check
from tests.support.tunings import path_here
from tests.support.vllm_layers import config_of_at_most, load, moe_config

pytestmark = pytest.mark.usefixtures("worker", "cache")

SHAPE = MoeSpec(2, 2, 128, 128, MXFP4, activation=Activation(limit=10.0))


@pytest.fixture
def beside_deep_gemm(monkeypatch):
    """A function that loads a layer, and one that says whether our kernels run a batch size."""
    whole, _ = exact_case(SHAPE, "mxfp4", 1)
    theirs = []

    def stock(_, hidden_states, topk_weights, topk_ids, **__):
        theirs.append(len(hidden_states))
        return reference_moe(whole, Batch(hidden_states, topk_weights, topk_ids))

    def start(byte_order=(0, 1, 2, 3)):
        monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", packing(byte_order))
        module = load(whole, "v4-flash")
        assert isinstance(standalone.experts_of(module), deep_gemm_moe.DeepGemmFP4Experts)
        assert module.w13_weight_scale.dtype == torch.int32

        def is_ours(tokens):
            batch = exact_case(SHAPE, "mxfp4", tokens)[1]
            with set_current_vllm_config(config_of_at_most(4)):
                standalone.forward(module, batch)
                theirs.clear()
                assert_rows_match(standalone.forward(module, batch), reference_moe(whole, batch))
            return not theirs

        return is_ours

    monkeypatch.setattr(deep_gemm_moe.DeepGemmFP4Experts, "_supports_current_device", lambda: True)
    monkeypatch.setattr(B12xExperts, "_supports_current_device", lambda: False)
    monkeypatch.setattr(deep_gemm, "get_mk_alignment_for_contiguous_layout", lambda: [128, 128])
    monkeypatch.setattr(FusedMoEKernel, "apply", stock)

    return start


def test_mxfp4_experts_read_deep_gemms_scales_and_take_small_batches(beside_deep_gemm):
    is_ours = beside_deep_gemm()
    assert [is_ours(tokens) for tokens in (1, 5, 129)] == [True, True, False]


def test_deep_gemm_keeps_a_layer_whose_scales_we_would_misread(beside_deep_gemm, log):
    assert not beside_deep_gemm(byte_order=(3, 2, 1, 0))(1)
    assert "vLLM's own kernel runs this layer: the two kernels' results differ" in log()[-1]


def test_they_race_up_to_vllms_largest_batch(beside_deep_gemm, monkeypatch):
    clock = fake_race(monkeypatch)
    clock.theirs = lambda tokens: 20.0 if tokens == 4 else 5.0
    is_ours = beside_deep_gemm()
    assert [is_ours(tokens) for tokens in (1, 2, 3, 4)] == [False, False, True, True]
    assert clock.sizes == [4, 2, 1]


@pytest.mark.skipif(not hasattr(workspace, "use_workspace_lane"), reason="it has one workspace")
def test_a_drafts_workspace_is_sized_for_the_batches_that_deep_gemm_keeps(monkeypatch):
    """vLLM's workspace manager and its sizes for DeepGEMM are real. Neither kernel is."""
    experts = deep_gemm_moe.DeepGemmFP4Experts
    monkeypatch.setattr(experts, "_supports_current_device", lambda: True)
    monkeypatch.setattr(experts, "apply", lambda _, output, **__: output.zero_())
    for module in (deep_gemm, deep_gemm_moe):
        monkeypatch.setattr(module, "get_mk_alignment_for_contiguous_layout", lambda: [128, 128])
    theoretical = "get_theoretical_mk_alignment_for_contiguous_layout"
    monkeypatch.setattr(deep_gemm, theoretical, lambda *_, **__: 128, raising=False)
    monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", packing((0, 1, 2, 3)))
    monkeypatch.setattr(
        FusedMoEKernelModularImpl, "_prepare", lambda _, x, w, ids, *__: (x, None, None, ids, w)
    )
    ours = []
    monkeypatch.setattr(
        moe_op, "execute", lambda _, b, out, *__: (ours.append(len(b.x)), out.zero_())[1]
    )
    monkeypatch.setattr(_Binding, "_check", lambda _, plans: {plan: plan for plan in plans})
    fake_race(monkeypatch).theirs = lambda tokens: 5.0 if tokens == 32 else 20.0
    whole, batch = exact_case(SHAPE, "mxfp4", 256)
    target, draft = load(whole, "v4-flash"), load(whole, "v4-flash")
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(torch.device("cpu"), None, 2)

    def run(layer, tokens):
        with workspace.use_workspace_lane(layer is draft), set_current_vllm_config(limits):
            ours.clear()
            standalone.forward(layer, batch._make(rows[:tokens] for rows in batch))
        return tokens in ours

    limits = config_of_at_most(256)
    assert run(target, 256) and run(draft, 64) and run(draft, 1)
    workspace.lock_workspace()
    assert not run(target, 32) and not run(draft, 32)


@pytest.mark.parametrize(("theirs", "expected"), [(5.0, "MarlinExperts"), (20.0, "Sm12xExperts")])
def test_a_made_up_layer_decides_against_another_layout(monkeypatch, theirs, expected):
    def marlin(layer, copies, backend, producer):
        return [("MarlinExperts", lambda batch, w=w: reference_moe(w, batch)) for w in copies]

    for experts in (B12xExperts, deep_gemm_moe.DeepGemmFP4Experts):
        monkeypatch.setattr(experts, "_supports_current_device", lambda: False)
    monkeypatch.setattr(standalone, "load", marlin)
    clock, config = fake_race(monkeypatch), config_of_at_most(4)
    config.additional_config = {"sm12x": {}}
    clock.theirs = lambda _: theirs
    with set_current_vllm_config(config), skipping_the_self_check():
        for _ in ("the first layer", "the next"):
            assert Mxfp4MoEMethod(moe_config(2, 2, 256, 128)).experts_cls.__name__ == expected
    (timing,) = tuning.read(path_here()).timings
    assert clock.sizes == [4, 2, 1] and (timing.kernel, timing.shared) == ("MarlinExperts", False)
    # It keys what vLLM compiles.
    assert ("whole" in config.additional_config["sm12x"]) is (expected == "Sm12xExperts")


@pytest.mark.parametrize(("inner", "shares"), [(288, False), (576, False), (1152, True)])
def test_experts_that_deep_gemm_would_pad_are_ours_alone(inner, shares, monkeypatch, log):
    monkeypatch.setattr(deep_gemm_moe.DeepGemmFP4Experts, "_supports_current_device", lambda: True)
    with set_current_vllm_config(VllmConfig()), skipping_the_self_check():
        method = Mxfp4MoEMethod(moe := moe_config(384, 6, 5120, inner))
    assert hasattr(method, "shares_with_sm12x") is shares
    sizes = method.maybe_roundup_sizes(5120, inner, moe.in_dtype, moe.moe_parallel_config)
    assert sizes == (5120, inner)
    assert ["MiB a layer" in line for line in log()] == [True] * (not shares)


def test_switches_reach_a_worker_that_lacks_the_variables(monkeypatch):
    monkeypatch.setenv("SM12X_DISABLE", "")
    carried = {"sm12x": {"disabled": ["dependent-launch"]}}
    with set_current_vllm_config(VllmConfig(additional_config=carried)):
        assert server.SERVER.options().disabled == ("dependent-launch",)
    assert tuning.plugin_build().endswith("without dependent-launch")
