"""DeepSeek's MoE modules as vLLM builds and loads them, down to our kernels in the interpreter.

vLLM's top-k kernels need a card, so its own router in plain torch stands in for them.
"""

import inspect

import pytest
import torch
from vllm import _custom_ops
from vllm.config import LoRAConfig
from vllm.model_executor.layers.fused_moe.b12x import B12xExperts
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmFP4Experts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.router import gate_linear
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils import deep_gemm

from sm12x_plugin.core.formats import MXFP4
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.ops import moe_block as adapter
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe_block.reference import reference_block
from sm12x_plugin.ops.reference import dequantize
from tests.layers import assert_rows_match, worst_row_error
from tests.measuring import fake_race
from tests.support.blocks import (
    CLAMP,
    HASH_ROUTER,
    UE8M0,
    V3_ROUTER,
    V4_ROUTER,
    block_of,
    exact_block,
)
from tests.support.linears import as_deep_gemm_packs, multiply_as_deep_gemm
from tests.support.models import packing
from tests.support.vllm_blocks import config_for, load_block

pytestmark = [
    pytest.mark.usefixtures("worker", "cache", "unchecked"),
    pytest.mark.newest,
]

V3 = block_of(MoeSpec(8, 2, 128, 128), V3_ROUTER._replace(scale=2.5))
V4 = block_of(MoeSpec(4, 2, 128, 128, MXFP4, activation=CLAMP), V4_ROUTER, UE8M0)
HASHED = V4._replace(router=HASH_ROUTER)
# vLLM's shared expert rounds its activations to FP8, and ours does not.
FP8_ERROR = 0.08


@pytest.fixture(autouse=True)
def _without_a_card(monkeypatch):
    def cutlass(a, b, scale_a, scale_b, dtype):
        return (dequantize(a, scale_a, (1, 128)) @ dequantize(b, scale_b, (128, 128))).to(dtype)

    def top_k(weights, ids, _, logits, renormalize, factor, bias, tokens, table, is_padding, **__):
        scores = torch.nn.functional.softplus(logits).sqrt()
        ids.copy_((scores + bias).topk(ids.shape[1]).indices if table is None else table[tokens])
        weights.copy_(scores.gather(1, ids.long()))
        weights *= factor / weights.sum(1, keepdim=True)
        if is_padding is not None:
            ids[is_padding] = -1

    monkeypatch.setenv("SM12X_PREFER", "moe")
    monkeypatch.setattr(compat.DeepGemmFp8BlockLinearKernel, "is_supported", lambda *_: (False, ""))
    monkeypatch.setenv("VLLM_USE_FUSED_MOE_GROUPED_TOPK", "0")
    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", "1")
    monkeypatch.setattr(_custom_ops, "cutlass_scaled_mm", cutlass)
    monkeypatch.setattr(_custom_ops, "topk_hash_softplus_sqrt", top_k)
    monkeypatch.setattr(
        gate_linear.GateLinear,
        "forward",
        lambda gate, x: ((x.float() @ gate.weight.float().T).to(gate.out_dtype or x.dtype), None),
    )
    with torch.library._scoped_library("vllm", "IMPL") as ops:
        ops.impl("moe_forward", moe_runner._moe_forward, "CPU")
        ops.impl("moe_forward_shared", moe_runner._moe_forward_shared, "CPU")
        with torch.compiler.set_stance("force_eager"):
            yield


def started(spec, tokens=3, **options):
    """A module after its warm-up, a function that runs it, and the weights and a batch."""
    weights, batch = exact_block(spec, tokens)
    module, run = load_block(weights, **options)
    run(batch)
    return module, run, weights, batch


def as_rounded_by(module, weights):
    rounds = module.gate.out_dtype != torch.float32
    spec = weights.router.spec._replace(rounds_logits=rounds)
    return weights._replace(router=weights.router._replace(spec=spec))


@pytest.mark.parametrize("spec", [V3, V4, HASHED], ids=["v3", "v4", "hash"])
def test_small_batches_run_as_one_op_and_padding_is_zero(spec, blocks_run, log):
    module, run, weights, batch = started(spec)
    batch.padding[1], batch.x[1] = True, torch.nan
    out = run(batch)
    assert_rows_match(out, reference_block(as_rounded_by(module, weights), batch))
    assert blocks_run == [3] and not out[1].any()
    assert "runs on the plugin's kernels at 1 to 16 tokens" in log()[-1]


@pytest.mark.parametrize("spec", [V3, V4], ids=["v3", "v4"])
def test_larger_batches_run_in_parts_as_they_would_without_the_op(spec, blocks_run, monkeypatch):
    _, run, weights, batch = started(spec, tokens=17)
    out = run(batch)
    monkeypatch.setenv("SM12X_OPS", "moe,linear")
    module, run_in_parts = load_block(weights)
    assert not isinstance(module.experts._forward_impl, adapter.Block)
    assert_rows_match(out, run_in_parts(batch))
    assert blocks_run == []


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor", "expert"])
def test_two_ranks_sum_to_the_whole(by_expert, blocks_run):
    spec = block_of(V3.experts._replace(inner=256), V3.router)
    weights, batch = exact_block(spec, 5)
    parallel = dict(tensor_parallel_size=2, enable_expert_parallel=by_expert)
    total = 0
    for rank in range(2):
        module, run = load_block(weights, config_for(spec, **parallel), rank, 2)
        total += [run(batch) for _ in range(2)][-1].float()
    assert blocks_run == [5, 5]
    expected = reference_block(as_rounded_by(module, weights), batch)
    assert_rows_match(total.bfloat16(), expected)


def test_a_model_that_calls_the_runners_body_gets_both_outputs(blocks_run):
    module, run, weights, batch = started(V4)
    with run.context():
        shared, routed = module.experts._forward_impl(batch.x, batch.x, batch.x, None)
    assert blocks_run == []
    assert worst_row_error(shared + routed, reference_block(weights, batch)) < FP8_ERROR


def test_torch_compile_sees_one_op_whatever_the_batch_size(blocks_run, monkeypatch):
    module, run, _, batch = started(V3, tokens=17)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    with torch.compiler.set_stance("default"):
        large, small = (
            run(batch._replace(x=batch.x[:n].clone(), padding=None), compiled) for n in (17, 3)
        )
    assert len(graphs) == 1 and "vllm.moe_forward(" in graphs[0].code and blocks_run == [3]
    assert worst_row_error(small, large[:3]) < FP8_ERROR


def test_lora_is_declined(log):
    config = config_for(V3)
    weights, _ = exact_block(V3, 1)
    module, _ = load_block(
        weights, config, before_processing=lambda _: setattr(config, "lora_config", LoRAConfig())
    )
    assert not isinstance(module.experts._forward_impl, adapter.Block)
    assert "router and shared expert: kernel does not support LoRA" in log()[-1]


def test_routes_are_recorded_though_that_begins_after_the_warm_up(blocks_run, log):
    module, run, _, batch = started(V3)
    recorded = []
    module.experts.router.set_capture_fn(recorded.append)
    run(batch)
    assert [ids.shape for ids in recorded] == [(3, 2)] and blocks_run == []
    assert "kernel does not record routes" in log()[-1]


def test_expert_load_balancing_is_declined(log):
    weights, _ = exact_block(V3, 1)
    module, _ = load_block(
        weights, before_processing=lambda m: setattr(m.experts.router, "eplb_state", object())
    )
    assert not isinstance(module.experts._forward_impl, adapter.Block)
    assert "does not support expert load balancing" in log()[-1]


@pytest.mark.parametrize(
    ("spec", "misread"),
    [
        (V3, dict(top_groups=4)),
        (V3, dict(scoring="softmax")),
        (V4, dict(scale=1.0)),
        (V4, dict(renormalize=False)),
    ],
    ids=["groups", "scoring", "scale", "renormalize"],
)
def test_a_router_that_we_misread_is_caught_at_the_start(
    spec, misread, blocks_run, log, monkeypatch
):
    read = adapter._router_of

    def faulty(*parts):
        router = read(*parts)
        return router._replace(spec=router.spec._replace(**misread))

    monkeypatch.setattr(adapter, "_router_of", faulty)
    _, run, weights, batch = started(spec)
    assert worst_row_error(run(batch), reference_block(weights, batch)) < FP8_ERROR
    assert blocks_run == [] and "the two routers differ" in log()[-1]


def test_the_race_gives_each_size_to_the_faster_block(blocks_run, log, monkeypatch):
    clock = fake_race(monkeypatch)
    monkeypatch.setenv("SM12X_PREFER", "moe,linear")
    clock.ours = lambda tokens: 10.0 if tokens <= 4 else 30.0
    _, run, _, batch = started(V4, tokens=16)
    for tokens in (2, 16):
        run(batch._replace(x=batch.x[:tokens], padding=None))
    assert blocks_run == [2] and max(clock.sizes) == 16


@pytest.mark.parametrize("misread", [None, "experts", "shared"])
def test_beside_deep_gemm_as_on_sm120_it_reads_the_packed_scales(
    misread, blocks_run, log, monkeypatch
):
    spec = block_of(V4.experts._replace(experts=2, hidden=256), V4_ROUTER, UE8M0)
    weights, batch = exact_block(spec, 3)
    dense = compat.DeepGemmFp8BlockLinearKernel

    def pack(sf, **_):
        if sf.shape[1] > 2:
            return packing((3, 2, 1, 0) if misread == "experts" else (0, 1, 2, 3))(sf)
        scales = sf[0] * (4 if misread == "shared" else 1)
        return as_deep_gemm_packs(scales.to(torch.float8_e8m0fnu))[None]

    def multiply(self, A, B, As, Bs):
        return (multiply_as_deep_gemm(A, B, Bs) / (4 if misread == "shared" else 1)).bfloat16()

    def experts(_, hidden_states, topk_weights, topk_ids, **__):
        return reference_moe(weights.experts, Batch(hidden_states, topk_weights, topk_ids))

    monkeypatch.setenv("SM12X_PREFER", "")
    monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", pack)
    monkeypatch.setattr(DeepGemmFP4Experts, "_supports_current_device", lambda: True)
    monkeypatch.setattr(B12xExperts, "_supports_current_device", lambda: False)
    monkeypatch.setattr(deep_gemm, "get_mk_alignment_for_contiguous_layout", lambda: [128, 128])
    monkeypatch.setattr(FusedMoEKernel, "apply", experts)
    monkeypatch.setattr(dense, "is_supported", lambda *_: (True, None))
    monkeypatch.setattr(dense, "apply_block_scaled_mm", multiply)
    monkeypatch.setattr(inspect.getmodule(dense), "is_deep_gemm_e8m0_used", lambda: True)
    monkeypatch.setattr(QuantFP8, "forward_cuda", lambda self, x: (x, None))
    module, run = load_block(weights)
    read = adapter.weights_of(module.experts)
    assert read.experts.w13_scale.dtype == read.shared.w13_scale.dtype == torch.int32
    out = [run(batch) for _ in range(2)][-1]
    assert worst_row_error(out, reference_block(weights, batch)) < FP8_ERROR
    assert blocks_run == ([] if misread else [3]), log()
