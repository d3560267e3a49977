"""Made-up attention layers, with caches that hold made-up requests.

As under prefix caching, the requests share the pages that they only read. Each has two pages of
its own in every cache, for the tokens that a batch adds.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.args import (
    ByCache,
    Compressor,
    Indexer,
    Layer,
    Matrix,
    Tokens,
    cache_widths,
    is_ring,
)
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
from sm12x_plugin.runtime.dtypes import (
    FP8,
    FP8_MAX,
    PACKED_SCALES,
    from_swizzled,
    packed_block_scales,
)
from sm12x_plugin.runtime.launch import ceil_div, next_power_of_2

# The most tokens that a batch has of one request.
LONGEST = 4
_SHARED_PAGES = 32
# vLLM's tokens in its largest page, and its padding of any page.
_PAGE_TOKENS, _PAGE_BYTES = 256, 576
_SPREAD = 64


def meta_layer(spec: AttentionSpec, packs_scales: bool) -> Layer:
    """Return a layer without data. With `packs_scales` it is laid out as in vLLM on sm_120."""

    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def matrix(rows: int, columns: int, groups: int | None = None) -> Matrix:
        values, blocks = empty(groups or 1, rows, columns, dtype=FP8), columns // BLOCK
        if spec.is_v41:
            words = empty(len(values), rows, blocks, dtype=PACKED_SCALES)
            is_swizzled = packs_scales and not groups
            return Matrix(values, from_swizzled(words, rows, 1) if is_swizzled else words, True)
        if packs_scales:
            return Matrix(values, packed_block_scales(rows, columns, len(values)))
        return Matrix(values, empty(len(values), rows // BLOCK, blocks, dtype=torch.float32))

    def compressor(width: int) -> Compressor | None:
        if not spec.has_compressor:
            return None
        if spec.is_v41 and width == INDEX_HEAD:
            return Compressor(empty(width, HEAD), empty(width))
        state = spec.state_width(width)
        bias = None if spec.is_v41 else empty(spec.ratio, state // 2, dtype=torch.float32)
        return Compressor(empty(state, spec.hidden), empty(width), bias)

    indexer = None
    if spec.has_indexer:
        query = matrix(spec.index_heads * INDEX_HEAD, spec.rank)
        indexer = Indexer(query, empty(spec.index_heads, spec.hidden), compressor(INDEX_HEAD))
    window, page_tokens = (32, 128) if spec.is_v41 else (64, _PAGE_TOKENS)
    states, keys = 8 // spec.overlap, page_tokens // (spec.ratio or 1)
    return Layer(
        spec,
        empty(spec.context, ROPE, dtype=torch.float32),
        matrix(spec.rank + HEAD, spec.hidden),
        empty(spec.rank),
        empty(HEAD),
        matrix(spec.heads * HEAD, spec.rank),
        empty(spec.heads, dtype=torch.float32),
        matrix(spec.output_rank, spec.heads // spec.groups * HEAD, spec.groups),
        matrix(spec.hidden, spec.groups * spec.output_rank),
        compressor(HEAD),
        indexer,
        meta_caches(spec, ByCache(window, states, keys, states, keys)),
    )


def meta_caches(spec: AttentionSpec, rows: ByCache) -> ByCache:
    """Return a layer's caches without data, with so many rows in a page of each."""
    caches = {}
    for name, width in cache_widths(spec).present().items():
        dtype = torch.float32 if name.endswith("states") else torch.uint8
        page = torch.empty(1, getattr(rows, name), width, dtype=dtype, device="meta")
        caches[name] = _cache_like(page, 1, page.device)
    return ByCache(**caches)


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
        edges = [long, 3, min(long, _last_with(spec, spec.top_k))]
        # The others complete no key at a ratio of 128, as few of a server's tokens do.
        return cls(spec, edges + [long - 12 - 4 * (n % 16) for n in range(spec.max_tokens)])

    @classmethod
    def at_edges(cls, spec: AttentionSpec) -> "Requests":
        """Return requests that are new, that fill pages, and that need each round of top-k."""
        counts = [spec.top_k + 4, *(9 * spec.top_k * FAN_OUT**n for n in (0, 1))]
        rounds = [_last_with(spec, count) for count in counts if spec.ratio]
        return cls(spec, [3, 127, 255, *rounds])

    def tables(self, caches: ByCache, device: torch.device) -> ByCache:
        """Return a block table for each cache, the window's and a ring's too."""
        request, tables = torch.arange(len(self.positions), device=device)[:, None], {}
        for salt, (name, cache) in enumerate(caches.present().items()):
            shared, page_tokens = self._shared_pages(name), tokens_a_page(self.spec, name, cache)
            column = torch.arange(ceil_div(self.end, page_tokens), device=device)
            since = column - self.positions.to(device)[:, None] // page_tokens
            if is_ring(self.spec, name):
                column, since = column[:1], torch.zeros_like(request)
            own = shared + (2 * request + since + salt) % (2 * len(request))
            tables[name] = own.where(since >= 0, (5 * column + request + salt) % shared).int()
        return ByCache(**tables)

    def with_tables(self, layer: Layer, device: torch.device) -> Layer:
        """Return the layer with those of these requests' block tables that the kernels read."""
        tables = self.tables(layer.caches, device)._replace(window=None)
        return layer._replace(tables=tables._replace(states=None) if self.spec.is_v41 else tables)

    def with_caches(self, layer: Layer, generator: torch.Generator) -> Layer:
        """Return the layer with made-up caches, and these requests' block tables."""
        device, caches = generator.device, {}
        for name, like in layer.caches.present().items():
            pages = self._shared_pages(name) + 2 * len(self.positions)
            cache = caches[name] = _cache_like(like, pages, device)
            if cache.is_floating_point():
                cache.normal_(generator=generator)
                continue
            slots, groups = pages * like.shape[1], (INDEX_HEAD if "index" in name else HEAD) // ROPE
            # Each group of columns has a size of its own, so that a misplaced scale shows.
            sizes = _normal(generator, slots, groups, 1).div_(2).exp2_()
            sizes[:, -1] *= 2  # So does a fault in RoPE, which turns only the last.
            values = _normal(generator, slots, groups, ROPE).mul_(sizes).flatten(1)
            write_keys(cache, torch.arange(slots, device=device), values)
        return self.with_tables(layer._replace(caches=ByCache(**caches)), device)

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
        tables, slots = self.tables(layer.caches, device), {}
        for name, cache in layer.caches.present().items():
            rows, each = cache.shape[1], spec.ratio if name.endswith("keys") else 1
            index = positions % rows if is_ring(spec, name) else positions // each
            if name == "window" or spec.has_compressor:
                slot = slots_in(getattr(tables, name), rows, requests, index)
                slots[name] = slot.where((positions + 1) % each == 0, -1)

        step = torch.arange(spec.window, device=device)
        count = (positions + 1).clamp(max=spec.window)
        recent = ((positions + 1 - count)[:, None] + step).minimum(positions[:, None])
        window = slots_in(tables.window, layer.caches.window.shape[1], requests[:, None], recent)
        keys = (positions + 1) // (spec.ratio or 1)
        return Tokens(
            x,
            positions,
            requests.int(),
            window.where(step < count[:, None], -1).int(),
            count.int(),
            _some_of(keys, spec.top_k) if spec.has_picks else None,
            _some_of(-(-keys // FAN_OUT), spec.candidates) if spec.candidates else None,
            *ByCache(**slots),
        )

    def _shared_pages(self, cache: str) -> int:
        """Return the pages that requests share. An indexer has more, as keys that repeat tie."""
        if cache != "index_keys":
            return _SHARED_PAGES
        return max(_SHARED_PAGES, next_power_of_2(self.end // _PAGE_TOKENS))


def tokens_a_page(spec: AttentionSpec, name: str, cache: Tensor) -> int:
    return cache.shape[1] * (spec.ratio if name.endswith("keys") else 1)


def normal_layer(like: Layer, requests: Requests, generator: torch.Generator) -> Layer:
    """Make up a layer whose projections keep unit variance."""
    device = generator.device

    def dense(weight: Tensor) -> Tensor:
        return _normal(generator, *weight.shape).mul_(weight.shape[1] ** -0.5).bfloat16()

    def norm(weight: Tensor) -> Tensor:
        return _normal(generator, len(weight)).div_(4).add_(1).bfloat16()

    def matrix(given: Matrix) -> Matrix:
        shape, (*rows, across), dtype = given.values.shape, given.scales.shape, given.scales.dtype
        values = _normal(generator, *shape).mul_(_SPREAD).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
        sizes = _normal(generator, *rows, across * (4 if dtype == PACKED_SCALES else 1))
        sizes = sizes.div_(2).exp2_() / (2 * _SPREAD * shape[-1] ** 0.5)
        scales = poisoned_like(given.scales, device)
        scales.copy_(scales_as(format_for(BLOCK), dtype, sizes))
        return Matrix(values, scales, given.is_mx)

    def compressor(given: Compressor | None) -> Compressor | None:
        if given is None:
            return None
        bias = None if given.bias is None else _normal(generator, *given.bias.shape)
        return Compressor(dense(given.weight), norm(given.norm), bias)

    angles = _normal(generator, ROPE // 2) * torch.arange(requests.end, device=device)[:, None]
    index = like.indexer
    layer = like._replace(
        rotations=torch.cat([angles.cos(), angles.sin()], dim=1),
        query_norm=norm(like.query_norm),
        key_norm=norm(like.key_norm),
        sink=_normal(generator, len(like.sink)).add_(1),
        compressor=compressor(like.compressor),
        indexer=index and Indexer(matrix(index[0]), dense(index[1]), compressor(index[2])),
        qkv=matrix(like.qkv),
        query=matrix(like.query),
        wo_a=matrix(like.wo_a),
        wo_b=matrix(like.wo_b),
    )
    return requests.with_caches(layer, generator)


def _last_with(spec: AttentionSpec, keys: int) -> int:
    """Return the last position at which an indexer has so many keys, which four divides."""
    return min(4, spec.ratio or 4) * keys - 1


def _some_of(counts: Tensor, most: int) -> Tensor:
    """Return a list of all numbers below each count, or of `most` of them from the last down."""
    step, counts = torch.arange(most, device=counts.device), counts[:, None]
    spread = counts - 1 - step * counts // most
    return spread.where(counts > most, step.where(step < counts, -1)).int()


def _cache_like(like: Tensor, pages: int, device: torch.device) -> Tensor:
    _, rows, width = like.shape
    stride = ceil_div(rows * width * like.itemsize, _PAGE_BYTES) * _PAGE_BYTES // like.itemsize
    memory = torch.zeros(pages, stride, dtype=like.dtype, device=device)
    return memory[:, : rows * width].unflatten(1, (rows, width))


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)
