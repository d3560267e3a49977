"""The block's output, against the reference."""

import dataclasses

import pytest
import torch

from sm12x_plugin.core.formats import FP8_BLOCK, FP8_BLOCKS, FP8_CHANNEL, MXFP4, MXFP8, NVFP4
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.ops.moe_block.args import validate
from sm12x_plugin.ops.moe_block.op import execute
from sm12x_plugin.ops.moe_block.reference import reference_block
from sm12x_plugin.runtime.arguments import UnsupportedError
from tests.conftest import ON_GPU
from tests.layers import assert_rows_match, plans_on_either_mma, spread
from tests.support.blocks import (
    CLAMP,
    HASH_ROUTER,
    REAL_BLOCKS,
    V3_ROUTER,
    block_of,
    exact_block,
    run_poisoned,
)
from tests.support.tiers import tiered

EXPERTS = MoeSpec(4, 2, 128, 32)
SMALL = block_of(EXPERTS)
BLOCKS = {
    "v3": block_of(EXPERTS._replace(experts=8), V3_ROUTER),
    "v4": block_of(EXPERTS._replace(format=MXFP4, activation=CLAMP)),
    "v4.1": block_of(EXPERTS._replace(format=MXFP4, inner=96), shared=MXFP8),
    "nvfp4": block_of(EXPERTS._replace(format=NVFP4), HASH_ROUTER),
    "alpha and beta": block_of(
        EXPERTS._replace(format=MXFP8, activation=Activation("silu", 7.0, 1.702, 1.0)), shared=MXFP8
    ),
    "ragged": block_of(
        MoeSpec(5, 3, 160, 80, FP8_BLOCKS[32, 32]), shared=FP8_BLOCKS[64, 64], shared_inner=160
    ),
    "expert parallel": block_of(EXPERTS._replace(global_experts=16)),
    **(REAL_BLOCKS if ON_GPU else {}),
}


def one_plan_of_each_path(spec):
    return list({plan.experts.decode: plan for plan in plans_on_either_mma(spec)}.values())


@pytest.mark.parametrize("name", BLOCKS)
def test_every_plan_matches_the_reference(name):
    for plan in plans_on_either_mma(BLOCKS[name]):
        weights, batch = exact_block(BLOCKS[name], 2 if plan.experts.decode else 9)
        out, _ = run_poisoned(weights, batch, plan)
        assert_rows_match(out, reference_block(weights, batch, plan.experts), plan)


@pytest.mark.parametrize("name", tiered(["v3", "v4", "nvfp4"], always=["v4"]))
def test_garbage_in_padding_gives_zeros_and_changes_no_other_row(name):
    for plan in one_plan_of_each_path(BLOCKS[name]):
        weights, batch = exact_block(BLOCKS[name], 4)
        clean, _ = run_poisoned(weights, batch, plan)
        batch.padding[::2], batch.x[0], batch.x[2] = True, torch.nan, torch.inf
        dirty, _ = run_poisoned(weights, batch, plan)
        assert torch.equal(dirty[1::2], clean[1::2]) and not dirty[::2].any(), plan
        batch.padding.fill_(True)
        assert not run_poisoned(weights, batch, plan)[0].any(), plan


def test_zeros_give_zeros_and_nan_stays_in_its_row():
    weights, batch = exact_block(SMALL, 3)
    weights.shared.w2[:, :64] = 0
    batch.x[0], batch.x[1, 7] = 0, torch.nan
    for plan in one_plan_of_each_path(SMALL):
        out, _ = run_poisoned(weights, batch, plan)
        assert not out[0].any() and out[1].isnan().all(), plan
        assert_rows_match(out[2:], reference_block(weights, batch)[2:], plan)


def test_a_token_with_only_remote_experts_gets_the_shared_expert_alone():
    spec = BLOCKS["expert parallel"]
    weights, batch = exact_block(spec, 2)
    weights.router.bias[weights.experts.expert_map >= 0] = -100
    alone = weights._replace(experts=dataclasses.replace(weights.experts, output_scale=0.0))
    for plan in one_plan_of_each_path(spec):
        assert_rows_match(run_poisoned(weights, batch, plan)[0], reference_block(alone, batch))


def test_the_experts_scale_leaves_the_shared_expert_as_it_is():
    weights, batch = exact_block(SMALL, 2)
    weights = weights._replace(experts=dataclasses.replace(weights.experts, output_scale=2.5))
    for plan in one_plan_of_each_path(SMALL):
        assert_rows_match(run_poisoned(weights, batch, plan)[0], reference_block(weights, batch))


def test_sixteen_tokens_that_all_take_the_same_experts():
    weights, batch = exact_block(SMALL, 16)
    weights.router.bias[1:3] = 100
    out, scratch = run_poisoned(weights, batch, plans_on_either_mma(SMALL)[-1])
    assert scratch.ids.unique().tolist() == [1, 2]
    assert_rows_match(out, reference_block(weights, batch))


def test_the_output_may_be_the_input_and_calls_repeat_bit_for_bit():
    spec = block_of(MoeSpec(64, 10, 1024, 256)) if ON_GPU else SMALL
    weights, batch = exact_block(spec, 16 if ON_GPU else 2)
    for plan in one_plan_of_each_path(spec):
        first, _ = run_poisoned(weights, batch, plan)
        for _ in range(50 if ON_GPU else 1):
            x = batch.x.clone()
            assert torch.equal(execute(weights, batch._replace(x=x), x, plan), first), plan


def test_experts_past_32_bit_offsets():
    spec = block_of(EXPERTS._replace(experts=3, top_k=3))
    weights, batch = exact_block(spec, 2)
    expected, layer = reference_block(weights, batch), weights.experts
    layer = dataclasses.replace(layer, w13=spread(layer.w13), w2=spread(layer.w2))
    for plan in one_plan_of_each_path(spec):
        out, _ = run_poisoned(weights._replace(experts=layer), batch, plan)
        assert_rows_match(out, expected, plan)


def test_the_shared_experts_scales_may_have_any_type():
    spec = block_of(EXPERTS, shared=MXFP8)
    (weights, batch), plan = exact_block(spec, 1), plans_on_either_mma(spec)[0]
    outputs = []
    for dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = {n: getattr(weights.shared, n).view(dtype) for n in ("w13_scale", "w2_scale")}
        viewed = weights._replace(shared=dataclasses.replace(weights.shared, **scales))
        outputs.append(run_poisoned(viewed, batch, plan)[0])
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (block_of(EXPERTS._replace(format=FP8_CHANNEL)), "no kernel for experts in FP8 per"),
        (block_of(EXPERTS, shared=MXFP4), "no kernel for a shared expert in MXFP4"),
        (block_of(EXPERTS, V3_ROUTER._replace(scoring="tanh")), "no kernel for tanh scores"),
        (block_of(EXPERTS._replace(experts=10), V3_ROUTER), "10 experts do not fill 4 groups"),
        (block_of(EXPERTS._replace(experts=64, top_k=33), shared=FP8_BLOCK), "limit of 32"),
    ],
)
def test_what_is_not_implemented_is_declined_with_the_reason(spec, words):
    assert words in spec.why_unsupported()


def test_tensors_that_the_kernels_would_misread_are_declined():
    weights, batch = exact_block(block_of(EXPERTS, HASH_ROUTER), 2)
    validate(weights, batch)
    router = weights.router
    for changed, tokens, words in (
        (router, batch._replace(x=batch.x.half()), "x "),
        (router, batch._replace(token_ids=None), "token_ids"),
        (router._replace(weight=router.weight.float()), batch, "the router's weight"),
        (router._replace(bias=router.weight[:, 0]), batch, "bias is given"),
        (router._replace(table=router.table.T.contiguous().T), batch, "the hash table"),
    ):
        with pytest.raises(UnsupportedError, match=words):
            validate(weights._replace(router=changed), tokens)
