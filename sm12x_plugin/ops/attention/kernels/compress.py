"""Device functions that save tokens' states, and make compressed keys of them."""

from typing import NamedTuple

import triton
import triton.language as tl

from sm12x_plugin.kernels.pdl import await_previous, prefetch
from sm12x_plugin.ops.attention.kernels.keys import (
    HEAD,
    INDEX_HEAD,
    Cache,
    load_rotation,
    normalized,
    page_of,
    rotate,
    store_key,
)

_ROWS_A_STEP = tl.constexpr(8)


class Compressing(NamedTuple):
    """A compressor's tensors, with the batch's slots in its two caches."""

    weight: tl.tensor
    norm: tl.tensor
    bias: tl.tensor
    states: Cache
    # Without a table, a request's states go round one page.
    state_table: tl.tensor
    # Without slots, `states` is scratch with a page for each token.
    state_slot: tl.tensor
    keys: Cache
    key_slot: tl.tensor


@triton.jit
def state_places(
    compressor: Compressing,
    positions: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Return where each token's state starts, whether it has one, and the bias of these columns."""
    if compressor.state_slot is None:
        slot = tl.where(live, token, -1)
    else:
        slot = tl.load(compressor.state_slot + token, mask=live, other=-1)
    bias = tl.zeros((token.shape[0], row.shape[0]), tl.float32)
    if compressor.bias is not None:
        place = tl.load(positions + token, mask=live, other=0)[:, None] % RATIO
        is_score = (slot[:, None] >= 0) & (row[None, :] >= WIDTH // 2)
        bias = tl.load(compressor.bias + (place - 1) * (WIDTH // 2) + row, is_score, other=0.0)
    return page_of(compressor.states, slot, ROWS) + slot % ROWS * WIDTH, slot >= 0, bias


@triton.jit
def _pool(
    compressor: Compressing,
    table: tl.tensor,
    position: tl.tensor,
    state_slot: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """Return the values that end at a position, each column weighted by a softmax of its scores."""
    STEP: tl.constexpr = min(_ROWS_A_STEP, OVERLAP * RATIO)
    column, step = tl.arange(0, WIDTH)[None, :], tl.arange(0, STEP)[:, None]
    source, page = position + 1 - OVERLAP * RATIO + step, state_slot // ROWS
    if compressor.state_table is not None:
        page = tl.load(compressor.state_table + table + source // ROWS, source >= 0, other=0)
    top = tl.full((1, WIDTH), float("-inf"), tl.float32)
    total, weight = tl.zeros_like(top), tl.zeros_like(top)
    await_previous(PDL)
    if RATIO == 1:
        return tl.load(page_of(compressor.states, page, 1) + column)
    else:
        for first in range(0, OVERLAP * RATIO, STEP):
            values = page_of(compressor.states, page, 1) + (first + step) // RATIO * WIDTH
            values += source % ROWS * (2 * OVERLAP * WIDTH) + column
            scores = tl.load(values + OVERLAP * WIDTH, mask=source >= 0, other=float("-inf"))
            values = tl.load(values, mask=source >= 0, other=0.0)
            source += STEP
            if compressor.state_table is not None:
                pages = compressor.state_table + table + source // ROWS
                page = tl.load(pages, mask=source <= position, other=0)
            new_top = tl.maximum(top, tl.max(scores, axis=0, keep_dims=True))
            shares, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
            total = total * decay + tl.sum(shares * values, axis=0, keep_dims=True)
            weight, top = weight * decay + tl.sum(shares, axis=0, keep_dims=True), new_top
        return total / weight


@triton.jit
def _to_index_key(weight: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Project a compressed key to the width of the indexer's. Both are rounded to bfloat16."""
    ROWS: tl.constexpr = 2 * _ROWS_A_STEP
    key, step = key.to(tl.bfloat16).to(tl.float32), tl.arange(0, INDEX_HEAD // ROWS)[:, None]
    weight += tl.arange(0, ROWS)[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    total = tl.zeros((INDEX_HEAD // ROWS, ROWS), tl.float32)
    for part in tl.range(INDEX_HEAD // ROWS, loop_unroll_factor=2):
        sums = tl.sum(tl.load(weight + part * (ROWS * HEAD)) * key, axis=1)
        total = tl.where(step == part, sums[None, :], total)
    return tl.reshape(total, (1, INDEX_HEAD)).to(tl.bfloat16).to(tl.float32)


@triton.jit
def compress(
    source: Compressing,
    target: Compressing,
    table_stride: tl.tensor,
    rotations: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    request: tl.tensor,
    SOURCE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the key that a token completes to `target`'s cache, from `source`'s states.

    The two are one compressor, except that V4.1's indexer starts from the layer's own key.
    """
    slot, state_slot = tl.load(target.key_slot + token), token
    if source.state_slot is not None:
        state_slot = tl.load(source.state_slot + token)
    if (slot >= 0) & (state_slot >= 0) & ((position + 1) % RATIO == 0):
        norm = tl.load(source.norm + tl.arange(0, SOURCE_WIDTH)[None, :])
        cos, sin = load_rotation(rotations, position + 1 - RATIO, WIDTH)
        if SOURCE_WIDTH != WIDTH:
            prefetch(target.weight, 2 * WIDTH * SOURCE_WIDTH, PDL)
            own_norm = tl.load(target.norm + tl.arange(0, WIDTH)[None, :])
        key = _pool(
            source, request.to(tl.int64) * table_stride, position, state_slot,
            SOURCE_WIDTH, RATIO, OVERLAP, STATE_ROWS, PDL,
        )  # fmt: skip
        key = normalized(key, norm, EPS)
        if SOURCE_WIDTH != WIDTH:
            key = normalized(_to_index_key(target.weight, key), own_norm, EPS)
        store_key(target.keys, slot, rotate(key, cos, sin), KEY_ROWS)
