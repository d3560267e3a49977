"""MoE blocks and batches for tests, and ways to run them."""

import dataclasses

import torch

from sm12x_plugin.core.formats import FP8_BLOCK, MXFP4, MXFP8, MXFP8_BLOCKS, fp8_blocks
from sm12x_plugin.ops.moe.scratch import views
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.ops.moe_block import pipeline, synthetic
from sm12x_plugin.ops.moe_block.op import MoeBlockOp, execute
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec, RouterSpec
from sm12x_plugin.ops.samples import exact_activations
from tests.layers import DEVICE, seeded
from tests.support.models import with_packed_scales

V3_ROUTER = RouterSpec("sigmoid", groups=4, top_groups=2)
V4_ROUTER = RouterSpec("sqrtsoftplus", scale=1.5)
HASH_ROUTER = V4_ROUTER._replace(has_bias=False, table_rows=64)


def block_of(experts, router=V4_ROUTER, shared=FP8_BLOCK, shared_inner=None):
    one = MoeSpec(1, 1, experts.hidden, shared_inner or experts.inner, shared)
    return MoeBlockSpec(experts, router, one._replace(activation=experts.activation))


UE8M0 = fp8_blocks((128, 128), ue8m0=True)
CLAMP = Activation(limit=10.0)
# One rank of each model.
REAL_BLOCKS = {
    "v3": block_of(MoeSpec(256, 8, 7168, 256), RouterSpec(groups=8, top_groups=4)),
    "v4": block_of(MoeSpec(256, 6, 4096, 1024, MXFP4, activation=CLAMP), shared=UE8M0),
    "v4-hash": block_of(MoeSpec(256, 6, 4096, 1024, MXFP4, activation=CLAMP), HASH_ROUTER, UE8M0),
    "v4.1": block_of(
        MoeSpec(384, 6, 5120, 576, MXFP4, activation=CLAMP),
        V4_ROUTER._replace(image_tokens=range(40, 45)),
        MXFP8,
    ),
}
REAL_BLOCKS["v4.1-sglang"] = block_of(
    REAL_BLOCKS["v4.1"].experts, V4_ROUTER._replace(image_tokens=range(40, 41)), MXFP8_BLOCKS
)


def sizes_of(spec):
    """The fields of a model's config that describe a block."""
    experts, router, _ = spec
    return dict(
        n_routed_experts=experts.experts,
        num_experts_per_tok=experts.top_k,
        hidden_size=experts.hidden,
        moe_intermediate_size=experts.inner,
        intermediate_size=experts.inner,
        n_shared_experts=1,
        swiglu_limit=experts.activation.limit,
        vocab_size=router.table_rows or 64,
        scoring_func=router.scoring,
        norm_topk_prob=router.renormalize,
        routed_scaling_factor=router.scale,
        n_group=router.groups,
        topk_group=router.top_groups,
        topk_method="noaux_tc",
    )


def exact_block(spec, tokens, seed=0):
    """Weights and a batch without padding, on which the kernels must match the reference."""
    op, generator = MoeBlockOp.of(spec), seeded(seed)
    weights = op.exact_weights(generator)
    batch = synthetic.normal_tokens(spec, op.like, tokens, generator)
    batch.x.copy_(exact_activations(spec.format, tokens, spec.experts.hidden, generator))
    return weights, batch


def run_poisoned(weights, batch, plan):
    """Returns the output, and the scratch with the routes. Both begin as NaN."""
    regions = pipeline.layout(weights.spec, len(batch.x))
    memory = torch.full((regions[-1].end,), 0xFF, dtype=torch.uint8, device=DEVICE)
    out = execute(weights, batch, torch.full_like(batch.x, torch.nan), plan, memory)
    return out, pipeline.Scratch._make(views(memory, regions))


def as_deep_gemm_lays_out(pattern):
    """A block of V4's with only shapes, as vLLM keeps it on sm_120."""
    shared = pattern.shared

    def words(weight):
        _, n, k = weight.shape
        return weight.new_empty(-(-k // 512), n, dtype=torch.int32).T[None, ::128]

    scales = dict(w13_scale=words(shared.w13), w2_scale=words(shared.w2), format=UE8M0)
    shared = dataclasses.replace(shared, **scales)
    return pattern._replace(experts=with_packed_scales(pattern.experts), shared=shared)
