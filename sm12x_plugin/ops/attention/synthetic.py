"""Made-up attention layers, with caches that hold made-up requests.

As under prefix caching, the requests share the pages that they only read. Each has two pages of
its own in every cache, for the tokens that a batch adds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.args import KEY_BYTES, Compressor, Indexer, Layer, Matrix, Tokens
from sm12x_plugin.ops.attention.caches import format_for, slots_in, write_keys
from sm12x_plugin.ops.attention.spec import (
    BLOCK,
    FAN_OUT,
    HEAD,
    INDEX_HEAD,
    ROPE,
    TIMED_CONTEXT,
    AttentionSpec,
)
from sm12x_plugin.ops.samples import poisoned_like, scales_as
from sm12x_plugin.runtime.dtypes import FP8, FP8_MAX, PACKED_SCALES, packed_block_scales
from sm12x_plugin.runtime.launch import ceil_div

# The most tokens that a batch has of one request.
LONGEST = 4
# The pages that requests share. An indexer has more, as keys that repeat would tie.
_SHARED_PAGES, _SHARED_INDEX_PAGES = 32, 512
# vLLM's tokens in a page of the window and of compressed keys, and its padding of any page.
_WINDOW_ROWS, _PAGE_TOKENS, _PAGE_BYTES = 64, 256, 576
_SPREAD = 64


def meta_layer(spec: AttentionSpec, packs_scales: bool) -> Layer:
    """Return a layer without data, laid out as in vLLM."""

    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def matrix(rows: int, columns: int) -> Matrix:
        scales = empty(rows // BLOCK, columns // BLOCK, dtype=torch.float32)
        if packs_scales:
            scales = packed_block_scales(rows, columns)
        return Matrix(empty(rows, columns, dtype=FP8), scales)

    def keys(rows: int, width: int) -> Tensor:
        return _cache_like(empty(1, rows, sum(KEY_BYTES[width]), dtype=torch.uint8), 1, "meta")

    def compressor(width: int) -> Compressor:
        values, table = spec.overlap * width, empty(1, 1, dtype=torch.int32)
        states = empty(1, 8 // spec.overlap, 2 * values, dtype=torch.float32)
        weights = empty(2 * values, spec.hidden), empty(spec.ratio, values, dtype=torch.float32)
        cache = keys(_PAGE_TOKENS // spec.ratio, width)
        return Compressor(*weights, empty(width), states, table, cache, table)

    indexer = None
    if spec.has_indexer:
        query = matrix(spec.index_heads * INDEX_HEAD, spec.rank)
        indexer = Indexer(query, empty(spec.index_heads, spec.hidden), compressor(INDEX_HEAD))
    return Layer(
        spec,
        packs_scales,
        empty(spec.context, ROPE, dtype=torch.float32),
        matrix(spec.rank + HEAD, spec.hidden),
        empty(spec.rank),
        empty(HEAD),
        matrix(spec.heads * HEAD, spec.rank),
        empty(spec.heads, dtype=torch.float32),
        keys(_WINDOW_ROWS, HEAD),
        compressor(HEAD) if spec.ratio > 1 else None,
        indexer,
    )


class Requests:
    """Requests whose next tokens are at these positions, each of which ends a group of four."""

    def __init__(self, spec: AttentionSpec, positions: Sequence[int]) -> None:
        last = max(1, spec.context // LONGEST - 1) * LONGEST - 1
        self.spec, self.positions = spec, torch.tensor(positions, device="cpu").clamp(3, last)
        self.end = int(self.positions.max()) + 1 + LONGEST

    @classmethod
    def timed(cls, spec: AttentionSpec) -> "Requests":
        """Return enough long requests for any batch. The first few are also at edges."""
        long = (min(spec.context, TIMED_CONTEXT) - 1) // _PAGE_TOKENS * _PAGE_TOKENS - 1
        edges = [long, 3, min(long, _unranked(spec))]
        return cls(spec, edges + [long - 4 - 8 * (n % 16) for n in range(spec.max_tokens)])

    @classmethod
    def at_edges(cls, spec: AttentionSpec) -> "Requests":
        """Return requests that are new, that fill pages, and that need each round of top-k."""
        rounds = [_unranked(spec) + 4, *(36 * spec.top_k * FAN_OUT**n - 1 for n in (0, 1))]
        return cls(spec, [3, 127, 255, *rounds[: 3 if spec.ratio > 1 else 0]])

    def table(self, cache: Tensor, ratio: int, salt: int, device: torch.device) -> Tensor:
        """Return a cache's block table. `salt` tells the tables of a layer's caches apart."""
        shared, page_tokens = self._shared_pages(cache), cache.shape[1] * ratio
        request = torch.arange(len(self.positions), device=device)[:, None]
        column = torch.arange(ceil_div(self.end, page_tokens), device=device)
        since = column - self.positions.to(device)[:, None] // page_tokens
        own = shared + (2 * request + since + salt) % (2 * len(request))
        return own.where(since >= 0, (5 * column + request + salt) % shared).int()

    def _shared_pages(self, cache: Tensor) -> int:
        is_index = (
            cache.shape[2] == sum(KEY_BYTES[INDEX_HEAD]) and self.end > _SHARED_PAGES * _PAGE_TOKENS
        )
        return _SHARED_INDEX_PAGES if is_index else _SHARED_PAGES

    def window_table(self, layer: Layer, device: torch.device) -> Tensor:
        return self.table(layer.window, 1, 0, device)

    def with_tables(self, layer: Layer, device: torch.device) -> Layer:
        """Return the layer with these requests' block tables."""
        compressors = [
            each._replace(
                state_table=self.table(each.states, 1, 2 * n + 1, device),
                key_table=self.table(each.keys, self.spec.ratio, 2 * n + 2, device),
            )
            for n, each in enumerate(layer.compressors)
        ]
        return layer.with_compressors(compressors)

    def with_caches(self, layer: Layer, generator: torch.Generator) -> Layer:
        """Return the layer with made-up caches, and these requests' block tables."""
        device = generator.device

        def empty(like: Tensor) -> Tensor:
            return _cache_like(like, self._shared_pages(like) + 2 * len(self.positions), device)

        def keys(like: Tensor, width: int) -> Tensor:
            slots = len(cache := empty(like)) * like.shape[1]
            # Each group of columns has a size of its own, so that a misplaced scale shows.
            sizes = _normal(generator, slots, width // ROPE, 1).div_(2).exp2_()
            values = _normal(generator, slots, width // ROPE, ROPE).mul_(sizes).flatten(1)
            write_keys(cache, torch.arange(slots, device=device), values)
            return cache

        layer = self.with_tables(layer, device)
        compressors = [
            each._replace(
                states=empty(each.states).normal_(generator=generator),
                keys=keys(each.keys, len(each.norm)),
            )
            for each in layer.compressors
        ]
        return layer.with_compressors(compressors)._replace(window=keys(layer.window, HEAD))

    def places(self, tokens: int, length: int, at_edges: bool) -> tuple[Tensor, Tensor]:
        """Return each token's request and position, for `length` tokens of each request."""
        token = torch.arange(tokens, device="cpu")
        requests = token // length
        later = 0 if at_edges else 1 + requests % (1 + LONGEST - length)
        return requests, self.positions[requests] + token % length + later

    def batch(self, layer: Layer, x: Tensor, requests: Tensor, positions: Tensor) -> Tokens:
        """Return a batch with the metadata that an engine would make for it."""
        spec, device = self.spec, x.device
        requests, positions = requests.to(device), positions.to(device)

        def listed(table: Tensor, rows: int, first: Any, count: Tensor, most: int) -> list[Tensor]:
            step = torch.arange(most, device=device)
            index = (first + step).clamp(max=table.shape[1] * rows - 1)
            slots = slots_in(table, rows, requests[:, None], index).where(step < count[:, None], -1)
            return [slots.int(), count.int()]

        table, rows = self.window_table(layer, device), layer.window.shape[1]
        count = (positions + 1).clamp(max=spec.window)
        window = listed(table, rows, (positions + 1 - count)[:, None], count, spec.window)
        own = slots_in(table, rows, requests, positions)
        fields: list[Tensor | None] = []
        for each in self.with_tables(layer, device).compressors:
            key = slots_in(each.key_table, each.keys.shape[1], requests, positions // spec.ratio)
            fields.append(slots_in(each.state_table, each.states.shape[1], requests, positions))
            fields.append(key.where((positions + 1) % spec.ratio == 0, -1))
            if not spec.has_indexer:
                counts = (positions + 1) // spec.ratio, ceil_div(self.end, spec.ratio)
                fields += [None, None, *listed(each.key_table, each.keys.shape[1], 0, *counts)]
        return Tokens(x, positions, requests.int(), own, *window, *fields)


def normal_layer(like: Layer, requests: Requests, generator: torch.Generator) -> Layer:
    """Make up a layer whose projections keep unit variance."""
    device = generator.device

    def dense(weight: Tensor) -> Tensor:
        return _normal(generator, *weight.shape).mul_(weight.shape[1] ** -0.5).bfloat16()

    def norm(weight: Tensor) -> Tensor:
        return _normal(generator, len(weight)).div_(4).add_(1).bfloat16()

    def matrix(given: Matrix) -> Matrix:
        (rows, columns), dtype = given.values.shape, given.scales.dtype
        values = _normal(generator, rows, columns).mul_(_SPREAD).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
        sizes = _normal(
            generator, rows // BLOCK, given.scales.shape[1] * (4 if dtype == PACKED_SCALES else 1)
        )
        sizes = sizes.div_(2).exp2_() / (_SPREAD * columns**0.5)
        scales = scales_as(format_for(BLOCK), dtype, sizes)
        return Matrix(values, poisoned_like(given.scales, device).copy_(scales))

    angles = _normal(generator, ROPE // 2) * torch.arange(requests.end, device=device)[:, None]
    layer = like._replace(
        rotations=torch.cat([angles.cos(), angles.sin()], dim=1),
        qkv=matrix(like.qkv),
        query_norm=norm(like.query_norm),
        key_norm=norm(like.key_norm),
        query=matrix(like.query),
        sink=_normal(generator, len(like.sink)).add_(1),
        indexer=like.indexer
        and Indexer(matrix(like.indexer.query), dense(like.indexer[1]), like.indexer.compressor),
    )
    compressors = [
        each._replace(
            weight=dense(each.weight),
            bias=_normal(generator, *each.bias.shape),
            norm=norm(each.norm),
        )
        for each in like.compressors
    ]
    return requests.with_caches(layer.with_compressors(compressors), generator)


def _unranked(spec: AttentionSpec) -> int:
    """Return the last position at which an indexer would pick every key."""
    return 4 * spec.top_k - 1


def _cache_like(like: Tensor, pages: int, device: torch.device | str) -> Tensor:
    _, rows, width = like.shape
    stride = ceil_div(rows * width * like.itemsize, _PAGE_BYTES) * _PAGE_BYTES // like.itemsize
    memory = torch.zeros(pages, stride, dtype=like.dtype, device=device)
    return memory[:, : rows * width].unflatten(1, (rows, width))


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)
