"""The launches that compute a MoE block under a plan.

The first computes the router's logits. The second picks the experts, beside the shared expert's
gate and up. The routed experts' own launches follow, and finish the shared expert on their way.
"""

import functools
from typing import Any, NamedTuple, TypeVar

import torch
import triton.language as tl

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.moe.args import Batch, is_swizzled
from sm12x_plugin.ops.moe.kernels.dense import Product, program_count
from sm12x_plugin.ops.moe.pipeline import Fused, Pipeline, as_read
from sm12x_plugin.ops.moe.scratch import Region, after, scratch_bytes, views
from sm12x_plugin.ops.moe_block import kernels
from sm12x_plugin.ops.moe_block.args import BlockWeights, RouterWeights, Tokens
from sm12x_plugin.ops.moe_block.plan import DenseTile, Plan
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec
from sm12x_plugin.ops.moe_block.top_k import Router
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain, next_power_of_2

_Argument = TypeVar("_Argument", Product, Router)


class Scratch(NamedTuple):
    experts: torch.Tensor
    logits: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    shared_h: torch.Tensor
    shared_out: torch.Tensor


@functools.lru_cache(maxsize=1024)
def layout(spec: MoeBlockSpec, tokens: int) -> list[Region]:
    """Return where each field of Scratch lies."""
    routes, shared = (tokens, spec.experts.top_k), spec.shared
    regions = [after((scratch_bytes(spec.experts, tokens, torch.bfloat16),), torch.uint8)]
    for size, dtype in (
        ((tokens, spec.scores), torch.bfloat16 if spec.router.rounds_logits else torch.float32),
        (routes, torch.float32),
        (routes, torch.int32),
        ((tokens, shared.inner), torch.bfloat16),
        ((tokens, shared.hidden), torch.float32),
    ):
        regions.append(after(size, dtype, regions[-1]))
    return regions


def launches(
    weights: BlockWeights,
    batch: Tokens,
    out: torch.Tensor,
    memory: torch.Tensor,
    plan: Plan,
    device: Device,
) -> list[Launch]:
    """Return a call's launches. `memory` is uint8 scratch, and `out` may be x."""
    (router, experts, shared), x, tokens = weights, batch.x, len(batch.x)
    scratch = Scratch._make(views(memory, layout(weights.spec, tokens)))
    logits = _product(x, router.weight, None, None, scratch.logits, plan.router)
    format, h = shared.format.unrounded, scratch.shared_h
    gate_up = _product(x, shared.w13[0], shared.w13_scale, format, h, plan.shared_gate_up)
    down = _product(h, shared.w2[0], shared.w2_scale, format, scratch.shared_out, plan.shared_down)
    options = dict(tokens=tokens, num_warps=4, maxnreg=plan.experts.registers)
    padding, (name, limit, alpha, beta) = batch.padding.view(torch.uint8), shared.activation
    choice = dict(
        options,
        router=_router(router, scratch.logits),
        token_ids=batch.token_ids,
        padding=padding,
        ids=scratch.ids,
        weights=scratch.weights,
        shared=gate_up,
        limit=limit,
        alpha=alpha,
        beta=beta,
        ACTIVATION=name,
        TOP_K=router.top_k,
        SLOTS=next_power_of_2(router.top_k),
    )
    routes = Batch(x, scratch.weights, scratch.ids)
    steps = [
        Launch(kernels.router_kernel, program_count(logits, tokens), dict(options, router=logits)),
        Launch(kernels.top_k_kernel, tokens + program_count(gate_up, tokens), choice),
        *Pipeline(experts, routes, out, scratch.experts, Fused(padding, down)).steps(plan.experts),
    ]
    return chain(steps, device)


def _product(
    a: torch.Tensor,
    w: torch.Tensor,
    scale: torch.Tensor | None,
    format: WeightFormat | None,
    out: torch.Tensor,
    tile: DenseTile,
) -> Product:
    """Describe a product with weights in this format, or in 16 bits."""
    stride_n = stride_k = 0
    rows, group, block_k = 1, None, tile.k
    if format and format.block and scale is not None:
        (rows, group), (scale, _, stride_n, stride_k) = format.block, as_read(scale, format)
        block_k = tile.k if format.microscaled else group
    constants = dict(
        K=a.shape[1],
        N=out.shape[1],
        STRIPS=ceil_div(len(w), tile.n),
        W_STRIDE_N=w.stride(0),
        W_SCALE_STRIDE_N=stride_n,
        W_SCALE_STRIDE_K=stride_k,
        SCALE_ROWS=rows,
        SWIZZLED=scale is not None and is_swizzled(scale),
        FORMAT=format.kernel if format else "unquantized_a16",
        GROUP=group,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=block_k,
        UNROLL=tile.k // block_k,
        LANES=tile.lanes,
        STAGES=tile.stages,
    )
    return _argument(Product, (a, w, scale, out), constants)


def _router(router: RouterWeights, logits: torch.Tensor) -> Router:
    spec, experts = router.spec, len(router.weight)
    constants = dict(
        EXPERTS=experts,
        SCORING=spec.scoring,
        RENORMALIZE=spec.renormalize,
        SCALE=spec.scale,
        GROUPS=spec.groups,
        TOP_GROUPS=spec.top_groups,
        TABLE_ROWS=spec.table_rows,
        FIRST_IMAGE_TOKEN=spec.image_tokens.start,
        IMAGE_TOKENS=len(spec.image_tokens),
        BLOCK_GROUPS=next_power_of_2(spec.groups),
        BLOCK_MEMBERS=next_power_of_2(experts // spec.groups),
    )
    return _argument(Router, (logits, router.bias, router.image_bias, router.table), constants)


def _argument(
    kind: type[_Argument], tensors: tuple[torch.Tensor | None, ...], constants: dict[str, Any]
) -> _Argument:
    return kind(*tensors, **{name: tl.constexpr(value) for name, value in constants.items()})
