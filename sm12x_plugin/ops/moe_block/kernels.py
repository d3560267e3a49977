"""The launches that come before the routed experts."""

import triton
import triton.language as tl

from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.ops.moe.kernels.activation import gated_activation
from sm12x_plugin.ops.moe.kernels.dense import Product, multiply, store
from sm12x_plugin.ops.moe_block.top_k import Router, choose_experts


@triton.jit(do_not_specialize=["tokens"])
def router_kernel(router: Product, tokens: tl.tensor, PDL: tl.constexpr) -> None:
    """Compute a tile of the router's logits."""
    release_next(PDL)
    logits, token, expert = multiply(router, tl.program_id(0), tokens)
    store(router, logits, token, expert, tokens)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["token_ids", "padding"])
def top_k_kernel(
    router: Router,
    token_ids: tl.tensor,
    padding: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    shared: Product,
    tokens: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store a token's routes, or in the later programs a tile of the shared expert's h.

    Those do not wait for the router, and so keep the memory busy until the routes are known.
    """
    release_next(PDL)
    program = tl.program_id(0)
    if program < tokens:
        await_previous(PDL)
        chosen, factors = choose_experts(router, program, token_ids, padding, TOP_K, SLOTS)
        slot = tl.arange(0, SLOTS)
        tl.store(ids + program * TOP_K + slot, chosen, mask=slot < TOP_K)
        tl.store(weights + program * TOP_K + slot, factors, mask=slot < TOP_K)
    else:
        pairs, token, column = multiply(shared, program - tokens, tokens, GATED=True)
        gate, up = tl.split(tl.reshape(pairs, (shared.BLOCK_M, shared.BLOCK_N // 2, 2)))
        h = gated_activation(gate, up, limit, alpha, beta, ACTIVATION, shared.out.dtype.element_ty)
        store(shared, h, token, column, tokens)
