"""DeepSeek's MoE module as SGLang builds and loads it, down to our kernels in the interpreter.

SGLang's GEMM for the router, its activations and its top-k kernels need a card. Plain torch stands
in for the first two, and its own code for the CPU for the last.
"""

import re

import pytest
import torch

from sm12x_plugin.core.formats import MXFP4, MXFP8_BLOCKS
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.ops import moe_block as adapter
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe_block.reference import reference_block, reference_routes
from sm12x_plugin.ops.reference import dequantize
from tests.layers import assert_rows_match, worst_row_error
from tests.measuring import fake_race
from tests.support.blocks import CLAMP, HASH_ROUTER, V3_ROUTER, V4_ROUTER, block_of, exact_block

pytestmark = [pytest.mark.usefixtures("enabled", "cache", "unchecked"), pytest.mark.newest]

V3 = block_of(MoeSpec(8, 2, 128, 128), V3_ROUTER._replace(scale=2.5))
V4 = block_of(MoeSpec(4, 2, 128, 128, MXFP4, activation=CLAMP))
HASHED = V4._replace(router=HASH_ROUTER)
V41 = block_of(V4.experts, V4_ROUTER._replace(image_tokens=range(40, 41)), MXFP8_BLOCKS)
# SGLang's shared expert rounds its activations to FP8, and ours does not.
FP8_ERROR = 0.08


@pytest.fixture(autouse=True)
def _without_a_card(stock, monkeypatch):
    from sglang.srt.layers import activation
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.quantization import fp8_utils
    from sglang.srt.models import deepseek_v2
    from sglang.srt.multimodal.dsv41 import vl_routing

    def cutlass(x, weight, block, scale, *_):
        return (x.float() @ dequantize(weight, scale, tuple(block)).T).bfloat16()

    def clamped(gate_up, out, limit):
        gate, up = gate_up.chunk(2, 1)
        out.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

    monkeypatch.setenv("SM12X_PREFER", "moe,linear")
    monkeypatch.setenv("SGLANG_OPT_USE_FUSED_HASH_TOPK", "0")
    monkeypatch.setattr(fp8_utils, "cutlass_w8a8_block_fp8_linear_with_fallback", cutlass)
    monkeypatch.setattr(
        deepseek_v2.MoEGate, "forward", lambda g, x, _: x.float() @ g.weight.float().T
    )
    monkeypatch.setattr(deepseek_v2, "silu_and_mul_clamp", clamped)
    monkeypatch.setattr(activation.SiluAndMul, "forward", activation.SiluAndMul.forward_native)
    monkeypatch.setattr(topk, "biased_grouped_topk", topk.biased_grouped_topk_impl)
    monkeypatch.setattr(topk, "biased_topk_jit_kernel_impl", topk.biased_topk_impl)
    monkeypatch.setattr(vl_routing, "is_cuda", lambda: False)
    monkeypatch.setattr(f"{compat.LAYERS}.moe.token_dispatcher.standard.get_device", lambda: "cpu")
    with torch.compiler.set_stance("force_eager"):
        yield


def started(spec, tokens=3, **options):
    """A module after its warm-up, a function that runs it, and the weights and a batch."""
    from tests.support.sglang_blocks import load_block

    weights, batch = exact_block(spec, tokens)
    module, run = load_block(weights, **options)
    run(batch)
    return module, run, weights, batch


@pytest.mark.parametrize("spec", [V3, V4, HASHED, V41], ids=["v3", "v4", "hash", "v4.1"])
def test_small_batches_run_as_one_op(spec, blocks_run, log):
    _, run, weights, batch = started(spec)
    if spec.router.image_tokens:
        batch.token_ids.copy_(torch.tensor([39, 40, 41]))
    assert_rows_match(run(batch), reference_block(weights, batch))
    assert blocks_run == [3], log()
    assert "runs on the plugin's kernels at 1 to 16 tokens" in log()[-1]


@pytest.mark.parametrize("spec", [V3, V4], ids=["v3", "v4"])
def test_larger_batches_run_in_parts(spec, blocks_run):
    _, run, weights, batch = started(spec, tokens=17)
    assert worst_row_error(run(batch), reference_block(weights, batch)) < FP8_ERROR
    assert blocks_run == []


@pytest.mark.parametrize("option", ["leave_output_sum", "return_moe_output"])
def test_a_caller_that_does_the_all_reduce_gets_the_sum_as_pieces(option, blocks_run):
    _, run, weights, batch = started(V4)
    pieces = run(batch, **{option: True})
    assert pieces.shared is None and blocks_run == [3]
    assert_rows_match(pieces.get_merged(), reference_block(weights, batch))


def test_sglang_does_the_all_reduce_of_our_sum(blocks_run, monkeypatch):
    module, run, weights, batch = started(V4)
    module.reduce_results = True
    monkeypatch.setattr(f"{compat.DEEPSEEK}.post_experts_all_reduce", lambda out: 2 * out)
    assert_rows_match(run(batch), 2 * reference_block(weights, batch))
    assert blocks_run == [3]


def test_a_call_without_the_shared_expert_runs_in_parts(blocks_run):
    _, run, weights, batch = started(V4)
    routed = reference_moe(weights.experts, reference_routes(weights.router, batch))
    assert worst_row_error(run(batch, skip_shared_experts=True), routed) < FP8_ERROR
    assert blocks_run == []


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor", "expert"])
def test_two_ranks_sum_to_the_whole_and_padding_is_zero(by_expert, blocks_run):
    from tests.support.sglang_blocks import load_block

    weights, batch = exact_block(block_of(V4.experts._replace(inner=256)), 5)
    batch.padding[3:], batch.x[3:], total = True, torch.nan, 0
    for rank in range(2):
        _, run = load_block(weights, rank, 2, by_expert)
        total += [run(batch, real_rows=torch.tensor(3)) for _ in range(2)][-1].float()
    assert blocks_run == [5, 5] and not total[3:].any()
    assert_rows_match(total.bfloat16(), reference_block(weights, batch))


@pytest.mark.parametrize(
    ("settings", "change", "what"),
    [
        (lambda: compat.get_exec().features, dict(enable_return_routed_experts=True), "routes"),
        (lambda: compat.get_exec().moe, dict(expert_distribution_recorder_mode="stat"), "routes"),
        (lambda: compat.get_exec().moe, dict(enable_eplb=True), "expert load balancing"),
        (lambda: compat.get_lora(), dict(enable_lora=True), "LoRA"),
    ],
)
def test_what_the_op_does_not_do_is_declined(settings, change, what, log):
    from tests.support.sglang_blocks import load_block

    module, _ = load_block(exact_block(V3, 1)[0])
    with settings().override(**change):
        assert adapter.block_of(module) is None
    assert re.search(f"router and shared expert: kernel does not support .*{what}", log()[-1])


@pytest.mark.parametrize(
    ("spec", "misread"),
    [(V3, dict(top_groups=4)), (V4, dict(renormalize=False)), (V41, dict(image_tokens=range(45)))],
    ids=["groups", "renormalize", "images"],
)
def test_a_misread_router_is_caught_at_the_start(spec, misread, blocks_run, log, monkeypatch):
    read = adapter._router_of

    def faulty(*parts):
        router = read(*parts)
        return router._replace(spec=router.spec._replace(**misread))

    monkeypatch.setattr(adapter, "_router_of", faulty)
    _, run, weights, batch = started(spec)
    assert worst_row_error(run(batch), reference_block(weights, batch)) < FP8_ERROR
    assert blocks_run == [] and "the two routers differ" in log()[-1]


def test_the_race_gives_each_size_to_the_faster_block(blocks_run, monkeypatch):
    clock = fake_race(monkeypatch)
    clock.ours = lambda tokens: 10.0 if tokens <= 4 else 30.0
    _, run, _, batch = started(V4, tokens=16)
    for tokens in (2, 16):
        run(batch._replace(x=batch.x[:tokens]))
    assert blocks_run == [2] and max(clock.sizes) == 16


def test_it_reads_experts_in_flashinfers_layout(flashinfer_experts, blocks_run):
    module, run, weights, batch = started(V4)
    assert module.routed_scaling_factor_fused_in_topk
    assert module.sm12x_block.baseline.backend.startswith("flashinfer")
    assert_rows_match(run(batch), reference_block(weights, batch))
    assert blocks_run == [3]
