"""vLLM's own layers and weight loaders, down to our kernels in the interpreter."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.v1.worker import workspace

from sm12x_plugin.autotune import bind, timing
from sm12x_plugin.autotune import experts as shared
from sm12x_plugin.autotune.timing import BaselineError
from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.ops import moe as adapter
from sm12x_plugin.engines.vllm.standalone import experts_of, forward
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.op import execute
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.ops.moe.synthetic import meta_layer
from sm12x_plugin.policy import decide
from tests.layers import FP8_FORMATS, assert_rows_match, exact_case, normal_case
from tests.support.models import HEADLINE, MODELS
from tests.support.tiers import tiered
from tests.support.tunings import record
from tests.support.vllm_layers import load, modular_kernel

pytestmark = pytest.mark.usefixtures("worker")

SHAPE = MoeSpec(4, 2, 128, 32)


@pytest.fixture
def stock_calls(monkeypatch):
    """vLLM's kernels need a card. The GPU tests check what the fallback computes."""
    calls = []

    def needs_a_card(_, **call):
        calls.append(len(call["output"]))

    def fails(*_):
        raise BaselineError("it needs a card")

    monkeypatch.setattr(adapter, "apply_fallback", needs_a_card)
    monkeypatch.setattr(timing, "compare", fails)
    return calls


@pytest.mark.parametrize("format", tiered(["block", "channel"], always=["block"]))
def test_a_loaded_checkpoint_is_served_byte_for_byte(format, log):
    whole, batch = normal_case(MoeSpec(4, 2, 128, 128), format, 3)
    layer = load(whole, format)
    assert_rows_match(forward(layer, batch), reference_moe(whole, batch))
    assert ["runs on the plugin's kernels" in line for line in log()] == [True]

    experts = experts_of(layer)
    held = [layer.w13_weight, layer.w2_weight, experts.w1_scale, experts.w2_scale]
    for kept, loaded in zip(
        held, [whole.w13, whole.w2, whole.w13_scale, whole.w2_scale], strict=True
    ):
        assert torch.equal(kept.view(torch.uint8), loaded.view(torch.uint8))


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tp", "ep"])
def test_ranks_sum_to_the_whole_layer(expert_parallel):
    """Under tensor parallelism the shard splits a scale block, so vLLM refines the scales."""
    whole, batch = exact_case(MoeSpec(4, 2, 128, 128), "block", 3)
    layers = [load(whole, "block", 2, rank, 2, expert_parallel) for rank in range(2)]
    assert all(isinstance(experts_of(layer), adapter.Sm12xExperts) for layer in layers)
    if not expert_parallel:
        w13_scale, w2_scale = (
            scale.repeat_interleave(2, 1).repeat_interleave(2, 2)
            for scale in (whole.w13_scale, whole.w2_scale)
        )
        whole = dataclasses.replace(
            whole, w13_scale=w13_scale, w2_scale=w2_scale, format=FP8_BLOCKS[64, 64]
        )
    assert_rows_match(sum(forward(layer, batch) for layer in layers), reference_moe(whole, batch))


@pytest.mark.parametrize("format", tiered(FP8_FORMATS, always=["block"]))
def test_each_format_in_a_workspace_sized_once_and_full_of_nan(format):
    layer, batch = exact_case(SHAPE, format, 30)
    _, run = modular_kernel(layer, 2)
    run(batch)
    workspace.lock_workspace()
    for tokens in (30, 5, 1):
        workspace.current_workspace_manager()._current_workspaces[0].fill_(0xFF)
        part = batch._make(tensor[:tokens] for tensor in batch)
        assert_rows_match(run(part), reference_moe(layer, part))


def test_the_output_may_lie_in_the_workspace(monkeypatch):
    apply = adapter.Sm12xExperts.apply
    layer, batch = exact_case(SHAPE, "block", 3)
    experts, run = modular_kernel(layer, 2)

    def apply_in_workspace(output, workspace13, **call):
        inside = workspace13.as_strided(output.shape, output.stride())
        apply(experts, output=inside, workspace13=workspace13, **call)
        output.copy_(inside)

    experts.apply = apply_in_workspace
    assert_rows_match(run(batch), reference_moe(layer, batch))


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        (MoEActivation.SILU, Activation(limit=2.0)),
        (MoEActivation.SWIGLUOAI_UNINTERLEAVE, Activation("silu", 7.0, 1.702, 1.0)),
        (MoEActivation.GELU_TANH, Activation("gelu_tanh")),
    ],
)
def test_activation_parameters_reach_the_kernels(kind, activation):
    layer, batch = exact_case(SHAPE, "channel", 3, activation=activation)
    _, limit, alpha, beta = activation
    _, run = modular_kernel(
        layer, 2, activation=kind, swiglu_limit=limit, swiglu_alpha=alpha, swiglu_beta=beta
    )
    assert_rows_match(run(batch), reference_moe(layer, batch))


@pytest.mark.parametrize(("alpha", "handed_over"), [(None, [3]), (1.702, [])])
def test_no_speed_hands_an_alpha_to_a_kernel_that_drops_it(cache, stock_calls, alpha, handed_over):
    layer, batch = exact_case(SHAPE, "block", 3)
    record(SHAPE, compat.ENGINE.baseline("moe", "fp8", "triton"), (2, 2))
    cache()
    modular_kernel(layer, 2, swiglu_alpha=alpha)[1](batch)
    assert stock_calls == handed_over


def test_a_router_weight_on_the_input_is_applied_once():
    layer, batch = exact_case(SHAPE._replace(top_k=1), "channel", 3)
    batch.topk_weights.fill_(0.5)
    expected = reference_moe(layer, batch._replace(x=batch.x / 2, topk_weights=None))
    assert_rows_match(modular_kernel(layer, 1)[1](batch, weight_on_input=True), expected)


def test_a_variant_that_fails_the_self_check_never_serves(monkeypatch, stock_calls, log, caplog):
    def faulty_card(layer, batch, out, plan, memory=None):
        return execute(layer, batch, out, plan, memory).mul_(2 if plan.decode else 1)

    monkeypatch.setattr(moe_op, "execute", faulty_card)
    layer, batch = exact_case(SHAPE, "block", 3)
    _, run = modular_kernel(layer, 2)
    assert_rows_match(run(batch), reference_moe(layer, batch))
    assert stock_calls == [1]  # To size its workspace.
    run(batch._make(tensor[:1] for tensor in batch))
    assert stock_calls == [1, 1]

    failure, success = log()
    assert "SELF-CHECK FAILED" in failure and "decode-early: error 1" in failure
    assert "decode" not in success
    assert [record.levelname for record in caplog.records if record.message == failure] == ["ERROR"]


@pytest.mark.parametrize("model", HEADLINE)
def test_scratch_is_at_most_a_third_of_stocks(model):
    shape = MODELS[model].shape
    sizes = 8192, 2 * shape.inner, shape.hidden, shape.top_k, shape.experts, shape.experts

    def reserved(**backend):
        experts, _ = modular_kernel(meta_layer(shape), shape.top_k, **backend)
        first, second, out = map(
            math.prod, experts.workspace_shapes(*sizes, None, MoEActivation.SILU)
        )
        return (max(first, out) + second) * torch.bfloat16.itemsize

    # Stock allocates x and h in FP8 beside its workspace.
    stock_fp8 = 8192 * (shape.hidden + shape.top_k * shape.inner)
    assert 3 * reserved() <= reserved(moe_backend="triton") + stock_fp8


def test_identical_layers_are_validated_chosen_for_and_checked_once(monkeypatch):
    homes = {"self_check": bind, "validate": shared, "decide": decide}
    spies = {name: mock.Mock(wraps=vars(home)[name]) for name, home in homes.items()}
    for name, spy in spies.items():
        monkeypatch.setattr(homes[name], name, spy)
    for seed in range(2):
        layer, batch = exact_case(SHAPE, "block", 2 + seed, seed=seed)
        _, run = modular_kernel(layer, 2)
        chosen_before = spies["decide"].call_count
        run(batch)
    assert spies["decide"].call_count == chosen_before
    assert spies["self_check"].call_count == spies["validate"].call_count == 1


def test_a_bias_attached_after_selection_goes_to_vllm(stock_calls, log):
    layer, batch = exact_case(SHAPE, "block", 3)
    experts, run = modular_kernel(layer, 2)
    experts.quant_config._w2.bias = torch.ones(4, 128)
    run(batch), run(batch)
    assert stock_calls == [3, 3]
    assert ["w2_bias" in line for line in log()] == [True]


@pytest.mark.parametrize("tokens", [1, 16, 1024, 8192])
@pytest.mark.parametrize("shape", [(256, 8, 7168, 256), (256, 8, 2048, 512), (16, 1, 512, 4096)])
def test_scratch_is_no_more_than_stocks(shape, tokens):
    count, top_k, hidden, inner = shape
    experts, _ = modular_kernel(exact_case(SHAPE, "block", 1)[0], 2)
    stock = TritonExperts(moe_config=experts.moe_config, quant_config=experts.quant_config)

    def reserved(kernel):
        first, second, output = kernel.workspace_shapes(
            tokens, 2 * inner, hidden, top_k, count, count, None, MoEActivation.SILU
        )
        first, second, output = (torch.Size(size).numel() for size in (first, second, output))
        return max(first, output) + second

    assert reserved(experts) <= reserved(stock)
