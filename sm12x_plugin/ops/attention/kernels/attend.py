"""Attention over a token's window and compressed keys, in splits that a second kernel merges.

A key is its own value. Logits are kept in base two.
"""

import math

import triton
import triton.language as tl

from sm12x_plugin.kernels.pdl import await_previous, prefetch_share, release_next
from sm12x_plugin.ops.attention import spec
from sm12x_plugin.ops.attention.kernels.indexer import count_keys
from sm12x_plugin.ops.attention.kernels.keys import (
    HEAD,
    Cache,
    load_keys,
    load_rotation,
    page_of,
    rotate,
)

_LOG2_E = tl.constexpr(math.log2(math.e))
_SCALE = tl.constexpr(math.log2(math.e) * spec.HEAD**-0.5)


@triton.jit
def _load_slots(
    window: tl.tuple, compressed: tl.tuple, tile: tl.tensor, ROWS: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Return the slots in a tile of N keys. The window's tiles come first."""
    slots, in_window = window
    index = tile * N + tl.arange(0, N)
    slot = tl.load(slots + index, mask=index < in_window, other=-1)
    if len(compressed) > 0:
        table, count, taken = compressed[:3]
        key = index - tl.cdiv(in_window, N) * N
        live = (key >= 0) & (key < taken)
        if len(compressed) > 3:
            key = tl.load(compressed[3] + key, mask=live, other=-1)
            live = (key >= 0) & (key < count)
        slot = tl.where(live, tl.load(table + key // ROWS, mask=live) * ROWS + key % ROWS, slot)
    return slot


@triton.jit(do_not_specialize=["window_stride", "key_table_stride", "splits"])
def attend_kernel(
    positions: tl.tensor,
    requests: tl.tensor,
    queries: tl.tensor,
    mean_squares: tl.tensor,
    window_cache: Cache,
    window_slot: tl.tensor,
    window: tl.tensor,
    window_stride: tl.tensor,
    window_count: tl.tensor,
    key_cache: Cache,
    key_table: tl.tensor,
    key_table_stride: tl.tensor,
    picks: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    PICKS_ARE_NEW: tl.constexpr,
    HEAD_EPS: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend with BLOCK_H of a token's heads to every `splits`-th tile of its keys.

    `partials` is [T, HEADS, splits, HEAD]. A split without keys writes only its `log_sums`.
    Heads are normalized unless HEAD_EPS is None.
    """
    release_next(PDL)
    HEAD_TILES: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    head = tl.program_id(0) % HEAD_TILES * BLOCK_H + tl.arange(0, BLOCK_H)
    split = tl.program_id(0) // HEAD_TILES % splits
    token = tl.program_id(0) // HEAD_TILES // splits
    is_live, head, column = head < HEADS, token * HEADS + head, tl.arange(0, HEAD)[None, :]
    is_real = tl.load(window_slot + token) >= 0
    recent = window + token * window_stride, tl.load(window_count + token, is_real, other=0)
    window_tiles = tl.cdiv(recent[1], BLOCK_N)
    tiles = window_tiles
    compressed: tl.tuple = ()
    if RATIO > 0:
        request = tl.load(requests + token, mask=is_real, other=0).to(tl.int64)
        count = count_keys(positions, window_slot, token, RATIO)
        compressed = key_table + request * key_table_stride, count, count
        if picks is not None:
            compressed = compressed[0], count, tl.minimum(count, TOP_K), picks + token * TOP_K
        tiles += tl.cdiv(compressed[2], BLOCK_N)
    await_previous(PDL and PICKS_ARE_NEW)
    slot = _load_slots(recent, compressed, split, KEY_ROWS, BLOCK_N)
    await_previous(PDL and not PICKS_ARE_NEW)
    if split >= tiles:
        tl.store(log_sums + head * splits + split, float("-inf"), mask=is_live)
        return

    query = tl.load(queries + head[:, None] * HEAD + column, mask=is_live[:, None], other=0.0)
    squares = tl.load(mean_squares + token) + tl.zeros((BLOCK_H,), tl.float32)
    if HEAD_EPS is not None:
        squares = tl.sum(query.to(tl.float32) * query, axis=1) / HEAD + HEAD_EPS * squares
    scale = _SCALE * tl.rsqrt(squares)
    top, weight = tl.full((BLOCK_H,), float("-inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    total = tl.zeros((BLOCK_H, HEAD), tl.float32)
    for tile in tl.range(split, tiles, splits, num_stages=1):
        in_window, live = tile < window_tiles, slot >= 0
        pages = page_of(window_cache, slot, WINDOW_ROWS), page_of(key_cache, slot, KEY_ROWS)
        row = tl.where(in_window, slot % WINDOW_ROWS, slot % KEY_ROWS)
        rows = tl.where(in_window, WINDOW_ROWS, KEY_ROWS)
        keys = load_keys(tl.where(in_window, pages[0], pages[1]), row, rows, live)
        slot = _load_slots(recent, compressed, tile + splits, KEY_ROWS, BLOCK_N)
        logits = tl.dot(query, tl.trans(keys)) * scale[:, None]
        logits = tl.where(live[None, :], logits, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, axis=1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        shares, decay = tl.exp2(logits - shift[:, None]), tl.exp2(top - shift)
        total = tl.dot(shares.to(tl.bfloat16), keys, total * decay[:, None])
        weight, top = weight * decay + tl.sum(shares, axis=1), new_top
    weight = tl.where(weight == 0, 1.0, weight)
    part = head * splits + split
    tl.store(partials + part[:, None] * HEAD + column, total / weight[:, None], is_live[:, None])
    tl.store(log_sums + part, top + tl.log2(weight), mask=is_live)


@triton.jit(do_not_specialize=["splits", "ahead_bytes"])
def merge_kernel(
    positions: tl.tensor,
    window_slot: tl.tensor,
    rotations: tl.tensor,
    sink: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.tensor,
    attended: tl.tensor,
    ahead: tl.tensor,
    ahead_bytes: tl.tensor,
    HEADS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge one head's splits with its sink, and undo RoPE. `ahead` is the next launch's matrix.

    Neither this launch nor the next lets the one after it start early. That one's programs would
    crowd onto the few SMs that are free by then, and take up to twice as long.
    """
    prefetch_share(ahead, ahead_bytes, PDL)
    token, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    split, column = tl.arange(0, MOST_SPLITS)[:, None], tl.arange(0, HEAD)[None, :]
    part, is_real = tl.program_id(0) * splits + split, tl.load(window_slot + token) >= 0
    cos, sin = load_rotation(rotations, tl.load(positions + token, is_real, other=0), HEAD)
    sunk = tl.load(sink + head) * _LOG2_E
    await_previous(PDL)

    log_sum = tl.load(log_sums + part, mask=split < splits, other=float("-inf"))
    # An empty split's values are read too, so that this load need not wait for the last.
    parts = tl.load(partials + part * HEAD + column, mask=split < splits, other=0.0)
    top = tl.maximum(tl.max(log_sum), sunk)
    top = tl.where(top == float("-inf"), 0.0, top)
    shares = tl.exp2(log_sum - top)
    weight = tl.sum(shares) + tl.exp2(sunk - top)
    total = tl.sum(tl.where(shares == 0, 0.0, shares * parts), axis=0, keep_dims=True)
    total = rotate(total / tl.where(weight == 0, 1.0, weight), cos, -sin)
    tl.store(attended + tl.program_id(0) * HEAD + column, total)
