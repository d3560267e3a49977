"""The public MoE call."""

from collections.abc import Sequence

import torch

from sm12x_plugin.ops.base import warm_up
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.op import MoeOp, execute, readable, signature
from sm12x_plugin.ops.moe.plan import schedule
from sm12x_plugin.ops.moe.validate import parse_activation, parse_format, validate
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.schedules import plan_at


def fused_moe(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    w13_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    block_shape: Sequence[int] | None = None,
    per_token: bool = True,
    a1_scale: torch.Tensor | None = None,
    a2_scale: torch.Tensor | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    swiglu_alpha: float | None = None,
    swiglu_beta: float | None = None,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    w13_global_scale: torch.Tensor | None = None,
    w2_global_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Send each token through its quantized experts and return their weighted sum, [M, H].

    The first call for a layer compiles the kernels for every batch size. Results repeat bit for
    bit, and the call never waits for the GPU, so it can be captured in a CUDA graph.

    Args:
        x: [M, H], bfloat16 or float16.
        w13: [E, 2I, H] e4m3, the gate half first.
        w2: [E, H, I] e4m3. MXFP4 and NVFP4 weights are uint8 and half as wide: two e2m1 values
            a byte, the low nibble first.
        topk_weights: [M, top_k] router weights.
        topk_ids: [M, top_k] experts. An id of -1, or any other out of range, adds nothing.
        w13_scale, w2_scale: float32 or UE8M0. [E], [E, rows] or [E, rows, 1]; with
            `block_shape`, [E, ceil(rows / block rows), ceil(columns / block columns)].
        block_shape: The rows and columns that share a weight scale, each 128, 64 or 32.
            Activations are then quantized in groups of that many columns. Or (1, 32), for MXFP4
            and MXFP8: the scales are UE8M0, and H and I are multiples of 32. Or (1, 16), for
            NVFP4: the scales are e4m3, and H and I are multiples of 16. Its activations keep
            their 16 bits, except in a large batch on a card with the FP4 MMA.
        per_token: Without `block_shape`, whether a dynamic scale covers a token or the batch.
            A token that is not finite gets NaN, and has no part in the batch's scale.
        a1_scale, a2_scale: One float32 each: a static scale for the input of w13, or of w2.
        activation: "silu", "gelu" or "gelu_tanh".
        swiglu_limit, swiglu_alpha, swiglu_beta: For "silu", h = g * sigmoid(alpha * g) *
            (u + beta), with g capped above at the limit and u on both sides.
        expert_map: For each id, its index in `w13` and `w2`, or -1 if it is on another rank.
        out: Where to write the result. It may be `x`, and overlaps no other argument.
        w13_global_scale, w2_global_scale: For NVFP4, [E] float32 factors of the weights. w13's may
            be [E, 2], for gate and up apart.

    Raises:
        TypeError, ValueError: An argument is not as described; nothing has been written.
    """
    if topk_weights is None:
        raise TypeError("topk_weights is None; expected a torch.Tensor")
    if not isinstance(per_token, bool):
        raise TypeError(f"per_token is {per_token!r}; expected True or False")
    layer = MoeWeights(
        w13,
        w2,
        w13_scale,
        w2_scale,
        parse_format(w2, block_shape, per_token, a1_scale is not None),
        a1_scale=a1_scale,
        a2_scale=a2_scale,
        activation=parse_activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta),
        expert_map=expert_map,
        w13_global_scale=w13_global_scale,
        w2_global_scale=w2_global_scale,
    )
    batch = Batch(x, topk_weights, topk_ids)
    validate(layer, batch, out)
    device = device_of(x.device)
    if out is None:
        out = x.new_empty(x.shape)
    tokens, top_k = topk_ids.shape
    if tokens == 0:
        return out
    batch = readable(layer, batch)
    warm_up(signature(layer, batch, out), lambda: MoeOp(layer, batch, out), x.device)
    return execute(layer, batch, out, plan_at(schedule(layer.spec(top_k), device), tokens))
