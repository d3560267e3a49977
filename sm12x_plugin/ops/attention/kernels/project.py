"""The projections before attention, which also write to the caches, and those after it.

Activations stay in bfloat16, so nothing has to quantize them first. The low-rank query is not
divided by its RMS either: attention scales its logits instead, and the indexer only ranks its keys.
"""

import triton
import triton.language as tl

from sm12x_plugin.kernels.pdl import await_previous, prefetch_share, release_next
from sm12x_plugin.ops.attention.kernels.compress import Compressing, compress, state_places
from sm12x_plugin.ops.attention.kernels.keys import (
    HEAD,
    INDEX_HEAD,
    ROPE,
    Cache,
    load_rotation,
    normalized,
    rotate,
    store_key,
)
from sm12x_plugin.ops.attention.kernels.product import Weights, product


@triton.jit
def _tile(
    program: tl.tensor, tokens: tl.tensor, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return a program's tokens and its first row of weights."""
    tiles = tl.cdiv(tokens, BLOCK_T)
    return program % tiles * BLOCK_T + tl.arange(0, BLOCK_T), program // tiles * BLOCK_N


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
    STATE: tl.constexpr,
    INDEX_STATE: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    INDEX_STATE_ROWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply a tile of tokens by BLOCK_N rows of one of the layer's four input projections.

    `projected` gets the query and key, `low_rank` the query times its norm's weight, and `gains`
    the weight of each of the indexer's heads. STATE and INDEX_STATE are the states' widths.
    """
    release_next(PDL)
    FIRST_STATE: tl.constexpr = RANK + HEAD
    FIRST_INDEX: tl.constexpr = FIRST_STATE + STATE
    FIRST_GAIN: tl.constexpr = FIRST_INDEX + INDEX_STATE
    token, first = _tile(tl.program_id(0), tokens, BLOCK_T, BLOCK_N)
    row, live = first + tl.arange(0, BLOCK_N), token < tokens
    if first < FIRST_STATE:
        norm = tl.load(query_norm + row, mask=row < RANK)[None, :]
        total = product(x + token * H, live, qkv, row, H, BLOCKS, WARPS, STAGES, first)
        tl.store(projected + token[:, None] * FIRST_STATE + row, total, mask=live[:, None])
        tl.store(low_rank + token[:, None] * RANK + row, total * norm, live[:, None] & (row < RANK))
    elif STATE + INDEX_HEADS > 0:
        # The three share one loop, as Triton would give several their own shared memory.
        if STATE > 0 and (INDEX_HEADS == 0 or first < FIRST_INDEX):
            weight, row, last = compressor.weight, row - FIRST_STATE, STATE
            places, kept, bias = state_places(
                compressor, positions, token, live, row, STATE, RATIO, STATE_ROWS
            )
        elif INDEX_STATE > 0 and first < FIRST_GAIN:
            weight, row, last = index_compressor.weight, row - FIRST_INDEX, INDEX_STATE
            places, kept, bias = state_places(
                index_compressor, positions, token, live, row, INDEX_STATE, RATIO, INDEX_STATE_ROWS
            )
        else:
            weight, row, last = head_weights, row - FIRST_GAIN, INDEX_HEADS
            places, kept = gains + token * INDEX_HEADS, live
            bias = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
        read = tl.minimum(row, last - 1)
        total = product(x + token * H, live, Weights(weight), read, H, BLOCKS, WARPS, STAGES)
        tl.store(places[:, None] + row, total + bias, mask=kept[:, None] & (row < last))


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
    mean_squares: tl.tensor,
    tokens: tl.tensor,
    RANK: tl.constexpr,
    HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    INDEX_STATE: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    INDEX_STATE_ROWS: tl.constexpr,
    INDEX_KEY_ROWS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write each token's keys in the first programs, and make its queries in the others.

    `mean_squares` gets that of the low-rank query, plus EPS.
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
        tl.store(mean_squares + own, tl.sum(unscaled * unscaled) / RANK + EPS)
        if slot >= 0:
            key = rotate(normalized(key, norm, EPS), cos, sin)
            store_key(window_cache, slot, key, WINDOW_ROWS)
    elif job >= CACHES:
        token, first = _tile(tl.program_id(0) - CACHES * tokens, tokens, BLOCK_T, BLOCK_N)
        weights, out, head, width, live = query, queries, HEAD, HEADS * HEAD, token < tokens
        if index_query is not None and first >= HEADS * HEAD:
            first, weights, out = first - HEADS * HEAD, index_query, index_queries
            width, head = INDEX_HEADS * INDEX_HEAD, INDEX_HEAD
        # The tile lies wholly inside the last ROPE columns of a head, or wholly outside them.
        turned = first % head - (head - ROPE)
        turns = live & (tl.load(window_slot + token, mask=live & (turned >= 0), other=-1) >= 0)
        angles = rotations + tl.load(positions + token, mask=turns, other=0)[:, None] * ROPE
        angles += turned // 2 + tl.arange(0, BLOCK_N // 2)[None, :]
        cosines = tl.load(angles, mask=turns[:, None], other=1.0)
        sines = tl.load(angles + ROPE // 2, mask=turns[:, None], other=0.0)
        await_previous(PDL)
        row = first + tl.arange(0, BLOCK_N)
        inputs = low_rank + token * RANK
        total = product(inputs, live, weights, row, RANK, BLOCKS, WARPS, STAGES, first)
        if turned >= 0:
            total = rotate(total, cosines, sines)
        tl.store(out + token[:, None] * width + row, total, mask=live[:, None])
    elif compressor is not None:
        position, request = tl.load(positions + own), tl.load(requests + own)
        if job == 1:
            compress(
                compressor, compressor, state_table_stride, rotations, own, position, request,
                HEAD, HEAD, RATIO, OVERLAP, STATE_ROWS, KEY_ROWS, EPS, PDL,
            )  # fmt: skip
        elif INDEX_STATE > 0:
            compress(
                index_compressor, index_compressor, index_state_table_stride, rotations, own,
                position, request, INDEX_HEAD, INDEX_HEAD, RATIO, OVERLAP, INDEX_STATE_ROWS,
                INDEX_KEY_ROWS, EPS, PDL,
            )  # fmt: skip
        elif index_compressor is not None:
            compress(
                compressor, index_compressor, state_table_stride, rotations, own, position, request,
                HEAD, INDEX_HEAD, RATIO, OVERLAP, STATE_ROWS, INDEX_KEY_ROWS, EPS, PDL,
            )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "scale_stride", "ahead_bytes"])
def project_output_kernel(
    x: tl.tensor,
    weights: Weights,
    scale_stride: tl.tensor,
    out: tl.tensor,
    ahead: tl.tensor,
    ahead_bytes: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply [T, GROUPS, K] by a matrix for each group. `ahead` is the next launch's matrix."""
    token, first = _tile(tl.program_id(0), tokens, BLOCK_T, BLOCK_N)
    group, first, live = first // N, first % N, token < tokens
    start, scales = weights.start + group * (N * K), weights.scales + group * scale_stride
    own = Weights(start, scales, *weights[2:])
    row, inputs = first + tl.arange(0, BLOCK_N), x + (token * GROUPS + group) * K
    await_previous(PDL)
    if ahead is not None:
        prefetch_share(ahead, ahead_bytes, PDL)
    total = product(inputs, live, own, row, K, BLOCKS, WARPS, STAGES, first)
    tl.store(out + (token[:, None] * GROUPS + group) * N + row, total, mask=live[:, None])
