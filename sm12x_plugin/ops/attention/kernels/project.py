"""The two launches of projections, which also write a batch's states and keys to the caches.

Activations stay in bfloat16, so nothing has to quantize them first. The low-rank query is not
divided by its RMS either: each head is normalized later, and the indexer only ranks its keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import load_block_scale
from sm12x_plugin.kernels.pdl import await_previous, prefetch, release_next
from sm12x_plugin.ops.attention import spec
from sm12x_plugin.ops.attention.kernels.keys import (
    HEAD,
    INDEX_HEAD,
    ROPE,
    Cache,
    load_rotation,
    page_of,
    rotate,
    store_key,
)

_BLOCK = tl.constexpr(spec.BLOCK)
_STATES_A_STEP = tl.constexpr(8)


class Weights(NamedTuple):
    """A matrix, with its scales and their strides if it is in FP8."""

    start: tl.tensor
    scales: tl.tensor = None
    row_stride: tl.tensor = None
    column_stride: tl.tensor = None


class Compressing(NamedTuple):
    """A compressor's tensors, with the batch's slots in its two caches."""

    weight: tl.tensor
    bias: tl.tensor
    norm: tl.tensor
    states: Cache
    state_table: tl.tensor
    state_slot: tl.tensor
    keys: Cache
    key_slot: tl.tensor


@triton.jit
def _product(
    x: tl.tensor,
    w: Weights,
    token: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    K: tl.constexpr,
    LANES: tl.constexpr,
    STAGES: tl.constexpr,
    first: tl.tensor = 0,
) -> tl.tensor:
    """Return the [tokens, rows] products. FP8 rows share the scales of row `first`."""
    column, lane = tl.arange(0, _BLOCK)[None, :], 0
    weights, inputs = w.start + row[:, None] * K + column, x + token[:, None] * K + column
    total = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
    if LANES > 1:  # Triton gives each product of a batch to one warp.
        lane = tl.arange(0, LANES)[:, None, None]
        weights, inputs = weights[None, :, :] + lane * _BLOCK, inputs[None, :, :] + lane * _BLOCK
        total = tl.zeros((LANES, row.shape[0], token.shape[0]), tl.float32)
    if w.scales is not None:
        scales = w.scales + first // _BLOCK * w.row_stride
    for block in tl.range(0, K // _BLOCK, LANES, num_stages=STAGES):
        left = tl.load(weights + block * _BLOCK)
        right = tl.trans(tl.load(inputs + block * _BLOCK, mask=live[:, None], other=0.0))
        if w.scales is None:
            total = tl.dot(left, right, total)
        else:
            # The conversion to bfloat16 is slow but by way of float32.
            part = tl.dot(left.to(tl.float32).to(tl.bfloat16), right)
            total += part * load_block_scale(scales, w.column_stride, block + lane, True)
    if LANES > 1:
        total = tl.sum(total, axis=0)
    return tl.trans(total)


@triton.jit
def _state_places(
    compressor: Compressing,
    positions: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    VALUES: tl.constexpr,
    RATIO: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Return where each token's state starts, whether it has one, and the bias of these columns.

    A state is VALUES values and then as many scores.
    """
    slot = tl.load(compressor.state_slot + token, mask=live, other=-1)
    place = tl.load(positions + token, mask=live, other=0)[:, None] % RATIO
    is_score = (slot[:, None] >= 0) & (row[None, :] >= VALUES)
    bias = tl.load(compressor.bias + (place - 1) * VALUES + row[None, :], mask=is_score, other=0.0)
    return page_of(compressor.states, slot, ROWS) + slot % ROWS * (2 * VALUES), slot >= 0, bias


@triton.jit(do_not_specialize=["tokens"])
def project_input_kernel(
    x: tl.tensor,
    positions: tl.tensor,
    qkv: Weights,
    query_norm: tl.tensor,
    compressor: Compressing,
    index_compressor: Compressing,
    head_weights: tl.tensor,
    projected: tl.tensor,
    low_rank: tl.tensor,
    gains: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    RANK: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    INDEX_STATE_ROWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply a tile of tokens by BLOCK_N rows of one of the layer's four input projections.

    `projected` gets the query and key, `low_rank` the query times its norm's weight, and `gains`
    the weight of each of the indexer's heads.
    """
    release_next(PDL)
    FIRST_STATE: tl.constexpr = RANK + HEAD
    FIRST_INDEX: tl.constexpr = FIRST_STATE + 2 * OVERLAP * HEAD
    FIRST_GAIN: tl.constexpr = FIRST_INDEX + 2 * OVERLAP * INDEX_HEAD
    tiles = tl.cdiv(tokens, BLOCK_T)
    token = tl.program_id(0) % tiles * BLOCK_T + tl.arange(0, BLOCK_T)
    first = tl.program_id(0) // tiles * BLOCK_N
    row, live = first + tl.arange(0, BLOCK_N), token < tokens
    if first < FIRST_STATE:
        norm = tl.load(query_norm + row, mask=row < RANK)[None, :]
        total = _product(x, qkv, token, live, row, H, LANES, STAGES, first)
        tl.store(projected + token[:, None] * FIRST_STATE + row, total, mask=live[:, None])
        tl.store(low_rank + token[:, None] * RANK + row, total * norm, live[:, None] & (row < RANK))
    elif compressor is not None:
        # The three share one loop, as Triton would give several their own shared memory.
        weight, row, last = compressor.weight, row - FIRST_STATE, FIRST_INDEX
        places, kept, bias = _state_places(
            compressor, positions, token, live & (first < FIRST_INDEX), row,
            OVERLAP * HEAD, RATIO, STATE_ROWS,
        )  # fmt: skip
        if index_compressor is not None:
            if first >= FIRST_GAIN:
                weight, row, last = head_weights, row + (FIRST_STATE - FIRST_GAIN), INDEX_HEADS
                places, kept = gains + token * INDEX_HEADS, live
            elif first >= FIRST_INDEX:
                weight, row = index_compressor.weight, row + (FIRST_STATE - FIRST_INDEX)
                places, kept, bias = _state_places(
                    index_compressor, positions, token, live, row,
                    OVERLAP * INDEX_HEAD, RATIO, INDEX_STATE_ROWS,
                )  # fmt: skip
        read = tl.minimum(row, last - 1)
        total = _product(x, Weights(weight), token, live, read, H, LANES, STAGES)
        tl.store(places[:, None] + row, total + bias, mask=kept[:, None] & (row < last))


@triton.jit
def _normalized(x: tl.tensor, norm: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / x.shape[1] + EPS) * norm


@triton.jit
def _compress(
    compressor: Compressing,
    table_stride: tl.tensor,
    rotations: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    request: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the key that a token completes. Each column is a softmax over its tokens' scores."""
    slot, state_slot = tl.load(compressor.key_slot + token), tl.load(compressor.state_slot + token)
    if (slot >= 0) & (state_slot >= 0) & ((position + 1) % RATIO == 0):
        column, step = tl.arange(0, WIDTH)[None, :], tl.arange(0, _STATES_A_STEP)[:, None]
        norm = tl.load(compressor.norm + column)
        cos, sin = load_rotation(rotations, position + 1 - RATIO, WIDTH)
        table = compressor.state_table + request.to(tl.int64) * table_stride
        source = position + 1 - OVERLAP * RATIO + step
        page = tl.load(table + source // STATE_ROWS, mask=source >= 0, other=0)
        top = tl.full((1, WIDTH), float("-inf"), tl.float32)
        total, weight = tl.zeros_like(top), tl.zeros_like(top)
        await_previous(PDL)
        for first in range(0, OVERLAP * RATIO, _STATES_A_STEP):
            values = page_of(compressor.states, page, 1) + (first + step) // RATIO * WIDTH
            values += source % STATE_ROWS * (2 * OVERLAP * WIDTH) + column
            scores = tl.load(values + OVERLAP * WIDTH, mask=source >= 0, other=float("-inf"))
            values = tl.load(values, mask=source >= 0, other=0.0)
            source += _STATES_A_STEP
            page = tl.load(table + source // STATE_ROWS, mask=source <= position, other=0)
            new_top = tl.maximum(top, tl.max(scores, axis=0, keep_dims=True))
            shares, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
            total = total * decay + tl.sum(shares * values, axis=0, keep_dims=True)
            weight, top = weight * decay + tl.sum(shares, axis=0, keep_dims=True), new_top
        key = rotate(_normalized(total / weight, norm, EPS), cos, sin)
        store_key(compressor.keys, slot, key, KEY_ROWS)


@triton.jit(do_not_specialize=["tokens", "state_table_stride", "index_state_table_stride"])
def project_query_kernel(
    positions: tl.tensor,
    requests: tl.tensor,
    rotations: tl.tensor,
    projected: tl.tensor,
    low_rank: tl.tensor,
    query: Weights,
    index_query: Weights,
    key_norm: tl.tensor,
    window_cache: Cache,
    window_slot: tl.tensor,
    compressor: Compressing,
    index_compressor: Compressing,
    state_table_stride: tl.tensor,
    index_state_table_stride: tl.tensor,
    queries: tl.tensor,
    index_queries: tl.tensor,
    head_eps: tl.tensor,
    tokens: tl.tensor,
    RANK: tl.constexpr,
    HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    INDEX_STATE_ROWS: tl.constexpr,
    INDEX_KEY_ROWS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write each token's keys in the first programs, and make its queries in the others.

    `head_eps` gets the epsilon with which a head is normalized as if its input had been.
    """
    release_next(PDL)
    CACHES: tl.constexpr = 1 + (compressor is not None) + (index_compressor is not None)
    job, own = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    if job == 0:
        column, low = tl.arange(0, HEAD)[None, :], tl.arange(0, triton.next_power_of_2(RANK))
        slot, norm = tl.load(window_slot + own), tl.load(key_norm + column)
        cos, sin = load_rotation(rotations, tl.load(positions + own, slot >= 0, other=0), HEAD)
        await_previous(PDL)
        unscaled = tl.load(projected + own * (RANK + HEAD) + low, mask=low < RANK, other=0.0)
        key = tl.load(projected + own * (RANK + HEAD) + RANK + column)
        tl.store(head_eps + own, EPS * (tl.sum(unscaled * unscaled) / RANK + EPS))
        if slot >= 0:
            key = rotate(_normalized(key, norm, EPS), cos, sin)
            store_key(window_cache, slot, key, WINDOW_ROWS)
    elif job >= CACHES:
        tiles, program = tl.cdiv(tokens, BLOCK_T), tl.program_id(0) - CACHES * tokens
        token = program % tiles * BLOCK_T + tl.arange(0, BLOCK_T)
        first, weights, out, head = program // tiles * BLOCK_N, query, queries, HEAD
        width, live = HEADS * HEAD, token < tokens
        if index_query is not None:  # noqa: SIM102
            if first >= HEADS * HEAD:
                first, weights, out = first - HEADS * HEAD, index_query, index_queries
                width, head = INDEX_HEADS * INDEX_HEAD, INDEX_HEAD
        prefetch(weights.start + first * RANK, BLOCK_N * RANK, PDL)
        # The tile lies wholly inside the last ROPE columns of a head, or wholly outside them.
        turned = first % head - (head - ROPE)
        turns = live & (tl.load(window_slot + token, mask=live & (turned >= 0), other=-1) >= 0)
        angles = rotations + tl.load(positions + token, mask=turns, other=0)[:, None] * ROPE
        angles += turned // 2 + tl.arange(0, BLOCK_N // 2)[None, :]
        cosines = tl.load(angles, mask=turns[:, None], other=1.0)
        sines = tl.load(angles + ROPE // 2, mask=turns[:, None], other=0.0)
        await_previous(PDL)
        row = first + tl.arange(0, BLOCK_N)
        total = _product(low_rank, weights, token, live, row, RANK, LANES, STAGES, first)
        if turned >= 0:
            total = rotate(total, cosines, sines)
        tl.store(out + token[:, None] * width + row, total, mask=live[:, None])
    elif compressor is not None:
        position, request = tl.load(positions + own), tl.load(requests + own)
        if job == 1:
            _compress(
                compressor, state_table_stride, rotations, own, position, request,
                HEAD, RATIO, OVERLAP, STATE_ROWS, KEY_ROWS, EPS, PDL,
            )  # fmt: skip
        elif index_compressor is not None:
            _compress(
                index_compressor, index_state_table_stride, rotations, own, position, request,
                INDEX_HEAD, RATIO, OVERLAP, INDEX_STATE_ROWS, INDEX_KEY_ROWS, EPS, PDL,
            )  # fmt: skip
