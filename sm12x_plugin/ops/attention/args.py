"""The tensors of the attention op, which are the engine's own weights, caches and metadata.

A cache is [pages, rows, width], and its pages may lie any multiple of 16 bytes apart. A slot is a
page's number times `rows`, plus a row. A slot of -1 is empty. A table lists each request's pages.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, INDEX_HEAD, ROPE, AttentionSpec
from sm12x_plugin.runtime.arguments import (
    UnsupportedValueError,
    expect,
    expect_contiguous,
)
from sm12x_plugin.runtime.dtypes import FP8, PACKED_SCALES
from sm12x_plugin.runtime.launch import ceil_div

# By a key's width, the bytes of its values and of its scales. A page has all its values first.
# A head's key is 448 of e4m3 with a UE8M0 scale for each 64, and then 64 of bfloat16.
# An indexer's is 128 of e4m3 with one float32 scale.
KEY_BYTES = {HEAD: (HEAD + ROPE, 8), INDEX_HEAD: (INDEX_HEAD, 4)}
_ALIGNMENT = 16


class Matrix(NamedTuple):
    """FP8 weights, with a scale for each block in float32 or packed as DeepGEMM has them."""

    values: Tensor
    scales: Tensor


class Compressor(NamedTuple):
    """Pools the projections of several tokens into one key."""

    # A token's values and then its scores, for each group of tokens that it is part of.
    weight: Tensor
    # What is added to the scores, by a token's place in its group.
    bias: Tensor
    norm: Tensor
    # A cache of those projections in float32, and its table.
    states: Tensor
    state_table: Tensor
    # A cache of the keys, and its table.
    keys: Tensor
    key_table: Tensor


class Indexer(NamedTuple):
    """Picks the compressed keys that a token attends to."""

    query: Matrix
    # Projects a token to the weight of each head's logits.
    head_weights: Tensor
    compressor: Compressor


class Layer(NamedTuple):
    spec: AttentionSpec
    # Whether the output's scales are UE8M0, four to a word. Otherwise they are float32.
    packs_scales: bool
    # For each position, RoPE's cosines and then its sines.
    rotations: Tensor
    # Projects a token to its low-rank query and its key.
    qkv: Matrix
    query_norm: Tensor
    key_norm: Tensor
    query: Matrix
    # Each head's logit of a key without a value.
    sink: Tensor
    # A cache of the latest tokens' keys.
    window: Tensor
    compressor: Compressor | None = None
    indexer: Indexer | None = None

    @property
    def compressors(self) -> list[Compressor]:
        return [each for each in (self.compressor, self.indexer and self.indexer[-1]) if each]

    @property
    def caches(self) -> list[Tensor]:
        """The window, and then each compressor's states and keys."""
        return [self.window, *(t for each in self.compressors for t in (each.states, each.keys))]

    def with_compressors(self, compressors: Sequence[Compressor]) -> "Layer":
        indexer = self.indexer and self.indexer._replace(compressor=compressors[1])
        return self._replace(compressor=compressors[0] if compressors else None, indexer=indexer)


class Tokens(NamedTuple):
    """A batch, with a row for each token. A row whose slots are all empty is padding."""

    x: Tensor
    positions: Tensor
    # The token's row in the tables.
    requests: Tensor
    # Where its own key goes, the slots in the window that it attends to, and how many those are.
    window_slot: Tensor
    window: Tensor
    window_count: Tensor
    # Where its state goes, and the key that it completes, if any.
    state_slot: Tensor | None = None
    key_slot: Tensor | None = None
    # The same for the indexer.
    index_state_slot: Tensor | None = None
    index_key_slot: Tensor | None = None
    # Without an indexer, the compressed keys that it attends to, and how many those are.
    compressed: Tensor | None = None
    compressed_count: Tensor | None = None

    @property
    def slots(self) -> list[tuple[Any, Any]]:
        """The slots of the states and of the keys, in the order of `Layer.compressors`."""
        pairs = (self.state_slot, self.key_slot), (self.index_state_slot, self.index_key_slot)
        return [pair for pair in pairs if pair[0] is not None]


class Attended(NamedTuple):
    """A result: the heads' outputs with RoPE undone, as [T, groups, columns] of e4m3."""

    values: Tensor
    scales: Tensor
    # The slots of the compressed keys that the indexer picked, in the order of their positions.
    picks: Tensor | None = None


def new_output(layer: Layer, x: Tensor) -> Attended:
    """Return an empty result, which is laid out as DeepGEMM reads it."""
    spec, tokens = layer.spec, len(x)
    columns, padded = spec.heads // spec.groups * HEAD, 4 * ceil_div(tokens, 4)
    values = x.new_empty(size=(spec.groups, tokens, columns), dtype=FP8).transpose(0, 1)
    dtype, each = (PACKED_SCALES, 4 * BLOCK) if layer.packs_scales else (torch.float32, BLOCK)
    scales = x.new_empty(size=(spec.groups, columns // each, padded), dtype=dtype)
    picks = layer.indexer and x.new_empty(size=(tokens, spec.top_k), dtype=torch.int32)
    return Attended(values, scales.permute(2, 0, 1)[:tokens], picks)


def validate(layer: Layer, batch: Tokens) -> None:
    """Raise UnsupportedError unless the kernels can read a call's tensors."""
    spec, device, tokens = layer.spec, batch.x.device, len(batch.x)

    def dense(name: str, tensor: Any, dtype: torch.dtype, *shape: int | str) -> None:
        expect(name, tensor, (dtype,), device, shape)
        expect_contiguous(name, tensor)

    def strided(name: str, tensor: Any, dtype: torch.dtype, *shape: int | str) -> None:
        expect(name, tensor, (dtype,), device, shape)
        expect_contiguous(f"a part of {name}", tensor[0])

    def cache(name: str, tensor: Any, dtype: torch.dtype, width: int) -> None:
        strided(name, tensor, dtype, "pages", "rows", width)
        if tensor.data_ptr() % _ALIGNMENT or tensor.stride(0) % _ALIGNMENT:
            raise UnsupportedValueError(f"the pages of {name} are not aligned")

    def matrix(name: str, given: Matrix, rows: int, columns: int) -> None:
        dense(name, given.values, FP8, rows, columns)
        each = 4 * BLOCK if given.scales.dtype == PACKED_SCALES else BLOCK
        shape = rows // BLOCK, ceil_div(columns, each)
        expect(f"{name}'s scales", given.scales, (torch.float32, PACKED_SCALES), device, shape)

    if reason := spec.why_unsupported():
        raise UnsupportedValueError(reason)
    dense("x", batch.x, torch.bfloat16, tokens, spec.hidden)
    dense("positions", batch.positions, torch.int64, tokens)
    dense("requests", batch.requests, torch.int32, tokens)
    dense("RoPE's table", layer.rotations, torch.float32, "positions", ROPE)
    matrix("the input projection", layer.qkv, spec.rank + HEAD, spec.hidden)
    matrix("the query's projection", layer.query, spec.heads * HEAD, spec.rank)
    dense("the query's norm", layer.query_norm, torch.bfloat16, spec.rank)
    dense("the key's norm", layer.key_norm, torch.bfloat16, HEAD)
    dense("the sink", layer.sink, torch.float32, spec.heads)
    cache("the window's cache", layer.window, torch.uint8, sum(KEY_BYTES[HEAD]))
    lists = [(batch.window, batch.window_count)]
    if layer.indexer:
        rows = spec.index_heads
        matrix("the indexer's query", layer.indexer.query, rows * INDEX_HEAD, spec.rank)
        dense("the indexer's weights", layer.indexer[1], torch.bfloat16, rows, spec.hidden)
    elif layer.compressor:
        lists.append((batch.compressed, batch.compressed_count))  # type: ignore[arg-type]
    for slots, count in lists:
        strided("a list of keys", slots, torch.int32, tokens, "keys")
        dense("a count of keys", count, torch.int32, tokens)
    for slots in (batch.window_slot, *(each for pair in batch.slots for each in pair)):
        dense("a slot mapping", slots, torch.int64, tokens)
    for each, width in zip(layer.compressors, KEY_BYTES, strict=False):
        values = spec.overlap * width
        dense("a compressor's weight", each.weight, torch.bfloat16, 2 * values, spec.hidden)
        dense("a compressor's bias", each.bias, torch.float32, spec.ratio, values)
        dense("a compressor's norm", each.norm, torch.bfloat16, width)
        cache("a compressor's states", each.states, torch.float32, 2 * values)
        cache("a compressor's keys", each.keys, torch.uint8, sum(KEY_BYTES[width]))
        for table in (each.state_table, each.key_table):
            strided("a block table", table, torch.int32, "requests", "pages")


def signature(layer: Layer, batch: Tokens) -> Hashable:
    """Return a key that is equal for calls that run the same kernels, whatever their batch size."""
    return (
        *layer[:2],
        batch.x.device,
        tuple(cache.shape[1:] for cache in layer.caches),
        tuple(t.dtype for t in leaves((layer, batch)) if isinstance(t, Tensor)),
    )


def leaves(nested: tuple[Any, ...]) -> list[Any]:
    """Return the fields of named tuples, and those of the tuples in them, in one list."""
    return [leaf for f in nested for leaf in (leaves(f) if isinstance(f, tuple) else (f,))]
