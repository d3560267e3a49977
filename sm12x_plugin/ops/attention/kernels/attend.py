"""Attention over a token's window and compressed keys, in splits that a second kernel merges.

A key is its own value. Logits are kept in base two.
"""

import math

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import as_float
from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.ops.attention import spec
from sm12x_plugin.ops.attention.kernels.indexer import count_keys
from sm12x_plugin.ops.attention.kernels.keys import (
    HEAD,
    Cache,
    load_keys,
    load_rotation,
    page_of,
    rotate,
    to_fp8,
)
from sm12x_plugin.runtime.dtypes import SMALLEST_AMAX

_BLOCK = tl.constexpr(spec.BLOCK)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SCALE = tl.constexpr(math.log2(math.e) * spec.HEAD**-0.5)
_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)


@triton.jit
def _load_slots(
    lists: tl.tuple, counts: tl.tuple, tile: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the slots in a tile of keys. The window's tiles come first."""
    window_tiles = tl.cdiv(counts[0], BLOCK_N)
    in_window = tile < window_tiles
    index = tl.where(in_window, tile, tile - window_tiles) * BLOCK_N + tl.arange(0, BLOCK_N)
    live = index < tl.where(in_window, counts[0], counts[1])
    return tl.load(tl.where(in_window, lists[0], lists[1]) + index, mask=live, other=-1)


@triton.jit(do_not_specialize=["window_stride", "compressed_stride", "splits"])
def attend_kernel(
    positions: tl.tensor,
    queries: tl.tensor,
    head_eps: tl.tensor,
    window_cache: Cache,
    window_slot: tl.tensor,
    window: tl.tensor,
    window_stride: tl.tensor,
    window_count: tl.tensor,
    key_cache: Cache,
    compressed: tl.tensor,
    compressed_stride: tl.tensor,
    compressed_count: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend with BLOCK_H of a token's heads to every `splits`-th tile of its keys.

    `partials` is [T, HEADS, splits, HEAD]. A split without keys writes only its `log_sums`.
    """
    release_next(PDL)
    HEAD_TILES: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    head = tl.program_id(0) % HEAD_TILES * BLOCK_H + tl.arange(0, BLOCK_H)
    split = tl.program_id(0) // HEAD_TILES % splits
    token = tl.program_id(0) // HEAD_TILES // splits
    is_live, head, column = head < HEADS, token * HEADS + head, tl.arange(0, HEAD)[None, :]
    is_real = tl.load(window_slot + token) >= 0
    if compressed_count is not None:
        count = tl.load(compressed_count + token, mask=is_real, other=0)
    elif RATIO > 1:
        count = tl.minimum(count_keys(positions, window_slot, token, RATIO), TOP_K)
    else:
        count = 0
    counts = tl.load(window_count + token, mask=is_real, other=0), count
    lists = window + token * window_stride, compressed + token * compressed_stride
    window_tiles = tl.cdiv(counts[0], BLOCK_N)
    tiles = window_tiles + tl.cdiv(count, BLOCK_N)
    await_previous(PDL)
    if split >= tiles:
        tl.store(log_sums + head * splits + split, float("-inf"), mask=is_live)
        return

    slot = _load_slots(lists, counts, split, BLOCK_N)
    query = tl.load(queries + head[:, None] * HEAD + column, mask=is_live[:, None], other=0.0)
    squares = tl.sum(query.to(tl.float32) * query.to(tl.float32), axis=1)
    scale = _SCALE * tl.rsqrt(squares / HEAD + tl.load(head_eps + token))
    top, weight = tl.full((BLOCK_H,), float("-inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    total = tl.zeros((BLOCK_H, HEAD), tl.float32)
    for tile in tl.range(split, tiles, splits, num_stages=1):
        in_window, live = tile < window_tiles, slot >= 0
        pages = page_of(window_cache, slot, WINDOW_ROWS), page_of(key_cache, slot, KEY_ROWS)
        row = tl.where(in_window, slot % WINDOW_ROWS, slot % KEY_ROWS)
        rows = tl.where(in_window, WINDOW_ROWS, KEY_ROWS)
        keys = load_keys(tl.where(in_window, pages[0], pages[1]), row, rows, live)
        slot = _load_slots(lists, counts, tile + splits, BLOCK_N)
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


@triton.jit(
    do_not_specialize=["splits", "scale_stride_t", "scale_stride_g", "scale_stride_k"],
    do_not_specialize_on_alignment=["scales"],
)
def merge_kernel(
    positions: tl.tensor,
    window_slot: tl.tensor,
    rotations: tl.tensor,
    sink: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.tensor,
    values: tl.tensor,
    value_stride_t: tl.tensor,
    value_stride_g: tl.tensor,
    scales: tl.tensor,
    scale_stride_t: tl.tensor,
    scale_stride_g: tl.tensor,
    scale_stride_k: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge one head's splits with its sink, undo RoPE, and quantize the result."""
    BLOCKS: tl.constexpr = HEAD // _BLOCK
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
    quantized, exponent = to_fp8(tl.reshape(total, (BLOCKS, _BLOCK)), _SMALLEST_AMAX)

    group, head, block = head // (HEADS // GROUPS), head % (HEADS // GROUPS), tl.arange(0, BLOCKS)
    values += token * value_stride_t + group * value_stride_g + head * HEAD
    tl.store(values + column, tl.reshape(quantized, (1, HEAD)))
    scales += token * scale_stride_t + group * scale_stride_g
    if scales.dtype.element_ty == tl.int32:
        tl.store((scales + head * scale_stride_k).to(tl.pointer_type(tl.uint8)) + block, exponent)
    else:
        tl.store(scales + (head * BLOCKS + block) * scale_stride_k, as_float(exponent))
