"""The indexer's two kernels: the logits of a token's compressed keys, and its top-k of them.

A logit is stored as its rank, which is an unsigned number in the same order. Beside the ranks lie
the largest of each 8 and of each 64. A top key is in one of the top k groups of any size, so a long
context takes several rounds, each of which splits the k groups that are left and chooses again.
"""

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import as_float
from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.ops.attention import spec
from sm12x_plugin.ops.attention.kernels.keys import (
    INDEX_HEAD,
    Cache,
    page_of,
    to_fp8,
)
from sm12x_plugin.runtime.dtypes import SMALLEST_AMAX

_FAN_OUT, _LEVELS = tl.constexpr(spec.FAN_OUT), tl.constexpr(3)
# The keys in the largest group whose rank is stored, and all the ranks that are stored for those.
LARGEST_GROUP = spec.FAN_OUT ** (_LEVELS.value - 1)
RANKS_A_GROUP = sum(spec.FAN_OUT**level for level in range(_LEVELS.value))
_LARGEST, _RANKS = tl.constexpr(LARGEST_GROUP), tl.constexpr(RANKS_A_GROUP)
_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)
# The rank of NaN, and of a key that does not exist. It is never picked.
_ABSENT, _PINNED = tl.constexpr(0), tl.constexpr(2**32 - 1)


@triton.jit
def count_keys(
    positions: tl.tensor, window_slot: tl.tensor, token: tl.tensor, RATIO: tl.constexpr
) -> tl.tensor:
    """Return how many compressed keys a token may see. Padding sees none."""
    position, slot = tl.load(positions + token), tl.load(window_slot + token)
    return tl.where(slot >= 0, (position.to(tl.int32) + 1) // RATIO, 0)


@triton.jit
def _ranks_of(ranks: tl.tensor, token: tl.tensor, size: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Return the start of a token's ranks for groups of `size` keys. It has up to `most` keys."""
    row = ranks.to(tl.pointer_type(tl.uint32)) + token.to(tl.int64) * (most // _LARGEST * _RANKS)
    return row + (most - most // size) // (_FAN_OUT - 1) * _FAN_OUT


@triton.jit
def _key_at(
    place: tl.tensor,
    candidates: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Return the key at each place among those that a token ranks, or a negative number.

    It ranks all of its `count` keys, unless they are more than BLOCKS candidates hold.
    """
    key = place
    if BLOCKS > 0:
        is_listed = (count > BLOCKS * _FAN_OUT) & (place >= 0)
        mask = is_listed & (place < BLOCKS * _FAN_OUT)
        block = tl.load(candidates + token * BLOCKS + place // _FAN_OUT, mask=mask, other=-1)
        key = tl.where(is_listed, block * _FAN_OUT + place % _FAN_OUT, place)
    return tl.where(key < count, key, -1)


@triton.jit(do_not_specialize=["tokens", "index_key_table_stride", "most_keys"])
def index_logits_kernel(
    positions: tl.tensor,
    requests: tl.tensor,
    window_slot: tl.tensor,
    index_queries: tl.tensor,
    gains: tl.tensor,
    index_key_cache: Cache,
    index_key_table: tl.tensor,
    index_key_table_stride: tl.tensor,
    candidates: tl.tensor,
    ranks: tl.tensor,
    most_keys: tl.tensor,
    tokens: tl.tensor,
    RATIO: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    INDEX_KEY_ROWS: tl.constexpr,
    TOP_K: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Rank a token's keys, of which its programs take BLOCK_N in turn."""
    release_next(PDL)
    token, start = tl.program_id(0) % tokens, tl.program_id(0) // tokens * BLOCK_N
    count = count_keys(positions, window_slot, token, RATIO)
    end = tl.minimum(count, CANDIDATES * _FAN_OUT) if CANDIDATES > 0 else count
    if (count <= TOP_K) | (start >= end):
        await_previous(PDL)
        return
    head = token * INDEX_HEADS + tl.arange(0, INDEX_HEADS)
    column, offset = tl.arange(0, INDEX_HEAD)[None, :], tl.arange(0, BLOCK_N)
    table = index_key_table + tl.load(requests + token).to(tl.int64) * index_key_table_stride
    await_previous(PDL)

    query = tl.load(index_queries + head[:, None] * INDEX_HEAD + column).to(tl.float32)
    gain = tl.load(gains + head)
    query, scale = to_fp8(query, _SMALLEST_AMAX)
    gain *= as_float(scale)
    for first in tl.range(start, end, tl.num_programs(0) // tokens * BLOCK_N, num_stages=STAGES):
        key = _key_at(first + offset, candidates, token, count, CANDIDATES)
        live, row = key >= 0, key % INDEX_KEY_ROWS
        page = page_of(index_key_cache, tl.load(table + key // INDEX_KEY_ROWS, live, other=0), 1)
        values = (page + row * INDEX_HEAD).to(tl.pointer_type(tl.float8e4nv))
        values = tl.load(values[:, None] + column, mask=live[:, None], other=0.0)
        scales = (page + INDEX_KEY_ROWS * INDEX_HEAD).to(tl.pointer_type(tl.float32))
        scales = tl.load(scales + row, mask=live, other=0.0)
        products = tl.dot(values, tl.trans(query))
        products = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL)
        # The sum with zero drops the sign of a zero.
        logit = tl.sum(products * gain[None, :], axis=1) * scales + 0.0
        bits = logit.to(tl.uint32, bitcast=True)
        rank = tl.where(logit < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)
        rank = tl.where(live & (logit == logit), rank, _ABSENT)
        for level in tl.static_range(_LEVELS):
            size = _FAN_OUT**level
            group = first // size + tl.arange(0, rank.shape[0])
            tl.store(_ranks_of(ranks, token, size, most_keys) + group, rank)
            if level + 1 < _LEVELS:
                rank = tl.max(tl.reshape(rank, (rank.shape[0] // _FAN_OUT, _FAN_OUT)), axis=1)


@triton.jit
def _select(rank: tl.tensor, TOP_K: tl.constexpr) -> tl.tuple:
    """Return which ranks are the top ones, their places and their count. The first wins a tie."""
    # Find the least of them a byte at a time, from a histogram of those that still match.
    least, wanted = tl.zeros((), tl.uint32), TOP_K
    for shift in tl.static_range(24, -1, -8):
        digit = (rank ^ least) >> shift
        counts = tl.histogram(digit.to(tl.int32), 256, mask=digit < 256)
        # Each sum below is two in one word: here of the bins that reach k, and of the ranks above.
        both = tl.sum(tl.where(tl.cumsum(counts, reverse=True) >= wanted, 1 << 16, counts))
        least |= ((both >> 16) - 1).to(tl.uint32) << shift
        wanted -= both & 0xFFFF
    is_above, is_equal = rank > least, (rank == least) & (rank != _ABSENT)
    flags = (is_above.to(tl.int32) << 16) + is_equal.to(tl.int32)
    before, totals = tl.cumsum(flags) - flags, tl.sum(flags)
    room = TOP_K - (totals >> 16)
    is_top = is_above | (is_equal & ((before & 0xFFFF) < room))
    place = (before >> 16) + tl.minimum(before & 0xFFFF, room)
    return is_top, place, (totals >> 16) + tl.minimum(totals & 0xFFFF, room)


@triton.jit(do_not_specialize=["most_keys"])
def index_top_k_kernel(
    positions: tl.tensor,
    window_slot: tl.tensor,
    candidates: tl.tensor,
    ranks: tl.tensor,
    most_keys: tl.tensor,
    picks: tl.tensor,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    CANDIDATES: tl.constexpr,
    GROUP: tl.constexpr,
    SPLIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the numbers of a token's top keys in the order in which it ranked them, and then -1.

    With a GROUP of several keys it picks candidate blocks, of which the latest is always one.
    """
    release_next(PDL)
    token, pick = tl.program_id(0), tl.arange(0, TOP_K)
    count = count_keys(positions, window_slot, token, RATIO)
    end = tl.minimum(count, CANDIDATES * _FAN_OUT) if CANDIDATES > 0 else count
    picks += token * TOP_K
    await_previous(PDL)

    kept = tl.where(pick * GROUP < end, pick, -1)
    if end > TOP_K * GROUP:
        size = GROUP
        while end > size * (SPLIT * TOP_K):
            size *= SPLIT
        # Each of the groups that are kept splits into parts of `size` keys.
        while size >= GROUP:
            part = kept[:, None] * SPLIT + tl.arange(0, SPLIT)[None, :]
            stored = tl.where(size < _FAN_OUT, 1, tl.where(size < _LARGEST, _FAN_OUT, _LARGEST))
            level = _ranks_of(ranks, token, stored, most_keys)
            rank = tl.zeros(part.shape, tl.uint32)
            for step in range(size // stored):
                group = part * (size // stored) + step
                mask = (part >= 0) & (group * stored < end)
                rank = tl.maximum(rank, tl.load(level + group, mask=mask, other=_ABSENT))
            if GROUP > 1:
                rank = tl.where(part == (end - 1) // size, _PINNED, rank)
            is_top, place, found = _select(tl.ravel(rank), TOP_K)
            tl.store(picks + place, tl.ravel(part), mask=is_top)
            tl.debug_barrier()
            kept = tl.load(picks + pick, mask=pick < found, other=-1)
            tl.debug_barrier()
            size //= SPLIT
    tl.store(picks + pick, _key_at(kept, candidates, token, count, CANDIDATES))
