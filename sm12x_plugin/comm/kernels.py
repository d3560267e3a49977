"""A message is one rank's share of a tensor: its int8 values, then a bfloat16 scale a group."""

import triton
import triton.language as tl

GROUP = tl.constexpr(64)
# So that zeros are not divided by zero.
_SMALLEST_AMAX = tl.constexpr(1e-30)
_FP16_MAX = tl.constexpr(65504.0)
_jit = triton.jit(do_not_specialize=["blocks"])


@triton.jit
def _places(
    messages: tl.tensor, index: tl.tensor, block: tl.tensor, blocks: tl.tensor, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to one block's values and scales, in a message of `blocks` blocks."""
    message = messages + index.to(tl.int64) * blocks * (GROUPS * (GROUP + 2))
    group = block.to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    scales = (message + blocks.to(tl.int64) * (GROUPS * GROUP)).to(tl.pointer_type(tl.bfloat16))
    return message + group * GROUP + tl.arange(0, GROUP)[None, :], scales + group


@triton.jit
def _store(places: tl.tuple, x: tl.tensor) -> None:
    scale = tl.maximum(tl.max(tl.abs(x), axis=1, keep_dims=True), _SMALLEST_AMAX) / 127
    # Up to a bfloat16, so that no value passes 127.
    scale = ((scale.to(tl.uint32, bitcast=True) + 0xFFFF) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(places[0], tl.floor(x * (1 / scale) + 0.5).to(tl.int8))
    # The maximum passes over a NaN. This makes NaN of the scale, for an infinity too.
    tl.store(places[1], scale + tl.sum(x * 0, axis=1, keep_dims=True))


@triton.jit
def _load(places: tl.tuple) -> tl.tensor:
    return tl.load(places[0]).to(tl.float32) * tl.load(places[1]).to(tl.float32)


@triton.jit
def _own_block(GROUPS: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.program_id(0).to(tl.int64) * (GROUPS * GROUP) + within


@_jit
def quantize_shares_kernel(
    x: tl.tensor, count: tl.tensor, messages: tl.tensor, blocks: tl.tensor, GROUPS: tl.constexpr
) -> None:
    index, program = _own_block(GROUPS), tl.program_id(0)
    values = tl.load(x + index, mask=index < count, other=0.0).to(tl.float32)
    _store(_places(messages, program // blocks, program % blocks, blocks, GROUPS), values)


@_jit
def sum_shares_kernel(
    messages: tl.tensor,
    total: tl.tensor,
    blocks: tl.tensor,
    RANKS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Sum the ranks' shares in their order, so that the same call gives the same bits."""
    block, first = tl.program_id(0), tl.zeros((), tl.int32)
    values = tl.zeros((GROUPS, GROUP), tl.float32)
    for rank in tl.static_range(RANKS):
        values += _load(_places(messages, first + rank, block, blocks, GROUPS))
    _store(_places(total, first, block, blocks, GROUPS), values)


@_jit
def widen_shares_kernel(
    messages: tl.tensor, out: tl.tensor, count: tl.tensor, blocks: tl.tensor, GROUPS: tl.constexpr
) -> None:
    index, program = _own_block(GROUPS), tl.program_id(0)
    values = _load(_places(messages, program // blocks, program % blocks, blocks, GROUPS))
    if out.dtype.element_ty == tl.float16:
        # Rounding may carry a sum that fits past the largest float16. A larger one stays as it is.
        is_near = tl.abs(values) <= _FP16_MAX * (1 + 2 / 127)
        values = tl.where(is_near, tl.clamp(values, -_FP16_MAX, _FP16_MAX), values)
    tl.store(out + index, values, mask=index < count)
