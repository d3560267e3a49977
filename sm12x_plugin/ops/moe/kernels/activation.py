"""The gated activation, rounded where the engines round it."""

import triton
import triton.language as tl


@triton.jit
def _rounded(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return value.to(DTYPE).to(tl.float32)


@triton.jit
def gate_and_up(
    first: tl.tensor,
    second: tl.tensor,
    global_scales: tl.tensor,
    expert: tl.tensor,
    GLOBAL_STRIDES: tl.constexpr,
    UP_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return gate and up, from the products with w13's two halves."""
    gate, up = (second, first) if UP_FIRST else (first, second)
    if global_scales is not None:
        gate *= tl.load(global_scales + expert * GLOBAL_STRIDES[0])
        up *= tl.load(global_scales + expert * GLOBAL_STRIDES[0] + GLOBAL_STRIDES[1])
    return gate, up


@triton.jit
def gated_activation(
    gate: tl.tensor,
    up: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    gate, up = _rounded(gate, DTYPE), _rounded(up, DTYPE)
    if limit is not None:
        # Comparisons keep a NaN, where min and max would hide it.
        if ACTIVATION != "silu_then_clamp":
            gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if ACTIVATION == "silu" or ACTIVATION == "silu_then_clamp":
        passed = tl.sigmoid(alpha * gate)
    elif ACTIVATION == "gelu":
        passed = 0.5 * (1.0 + tl.erf(gate * 0.7071067811865476))
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        # (1 + tanh(z)) / 2 is sigmoid(2 z); the constant is 2 sqrt(2 / pi).
        passed = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    gate = _rounded(gate * passed, DTYPE)
    if ACTIVATION == "silu_then_clamp":
        gate = tl.where(gate > limit, limit, gate)
    return (gate * (up + beta)).to(DTYPE)
