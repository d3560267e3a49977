"""The tensors of the attention op, which are the engine's own weights, caches and metadata.

A cache is [pages, rows, width], and its pages may lie any multiple of 16 bytes apart. A slot is a
page's number times `rows`, plus a row. A slot of -1 is empty. A table lists each request's pages.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from sm12x_plugin.core.formats import MXFP8, WeightFormat, fp8_blocks
from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, INDEX_HEAD, ROPE, AttentionSpec

# By a key's width, the bytes of its values and of its scales. A page has all its values first.
# A head's key is 448 of e4m3 with a UE8M0 scale for each 64, and then 64 of bfloat16.
# An indexer's is 128 of e4m3 with one float32 scale.
KEY_BYTES = {HEAD: (HEAD + ROPE, 8), INDEX_HEAD: (INDEX_HEAD, 4)}


class Matrix(NamedTuple):
    """FP8 weights as [groups, rows, columns], with their scales.

    A block's scale is in float32, or packed as DeepGEMM has it. MXFP8's are four to a word, and
    may be swizzled as FlashInfer has them.
    """

    values: Tensor
    scales: Tensor
    is_mx: bool = False

    @property
    def format(self) -> WeightFormat:
        return MXFP8 if self.is_mx else fp8_blocks((BLOCK, BLOCK), ue8m0=True)


class Compressor(NamedTuple):
    """Pools the projections of several tokens into one key."""

    # Projects a token to its state: values and then scores, for each group that it is part of.
    # In V4.1's indexer, it projects the layer's own compressed key instead.
    weight: Tensor
    norm: Tensor
    # What V4 adds to the scores, by a token's place in its group.
    bias: Tensor | None = None


class Indexer(NamedTuple):
    """Picks the compressed keys that a token attends to."""

    query: Matrix
    # Projects a token to the weight of each head's logits.
    head_weights: Tensor
    compressor: Compressor | None = None


class ByCache(NamedTuple):
    """Something for each cache that a layer uses, and None for the others."""

    # The latest tokens' keys.
    window: Any = None
    # The compressor's states in float32. V4.1 has one page for a request, which is a ring.
    states: Any = None
    keys: Any = None
    index_states: Any = None
    index_keys: Any = None

    def present(self) -> dict[str, Any]:
        return {name: each for name, each in self._asdict().items() if each is not None}


class Layer(NamedTuple):
    spec: AttentionSpec
    # For each position, RoPE's cosines and then its sines.
    rotations: Tensor
    # Projects a token to its low-rank query and its key.
    qkv: Matrix
    query_norm: Tensor
    key_norm: Tensor
    query: Matrix
    # Each head's logit of a key without a value.
    sink: Tensor
    # The output's two projections. The first has a matrix for each group of heads.
    wo_a: Matrix
    wo_b: Matrix
    compressor: Compressor | None
    indexer: Indexer | None
    caches: ByCache
    # The kernels need none for the window or for a ring.
    tables: ByCache = ByCache()

    @property
    def index_compressor(self) -> Compressor | None:
        return self.indexer.compressor if self.indexer else None


class Tokens(NamedTuple):
    """A batch, with a row for each token. A row whose slots are all empty is padding."""

    x: Tensor
    positions: Tensor
    # The token's row in the tables.
    requests: Tensor
    # The slots in the window that it attends to, and how many those are.
    window: Tensor
    window_count: Tensor
    # The numbers of the compressed keys that it attends to, and of the candidate blocks. Each list
    # is filled up with -1. A layer writes those that it makes, for later layers to read.
    picks: Any
    candidates: Any
    # Where it writes to each cache.
    window_slot: Tensor
    state_slot: Any = None
    key_slot: Any = None
    index_state_slot: Any = None
    index_key_slot: Any = None

    @property
    def slots(self) -> ByCache:
        return ByCache._make(self[-len(ByCache._fields) :])


def cache_widths(spec: AttentionSpec) -> ByCache:
    """Return the elements in a row of each cache that a layer uses."""
    has_states = spec.has_compressor and spec.ratio > 1
    return ByCache(
        sum(KEY_BYTES[HEAD]),
        spec.state_width(HEAD) if has_states else None,
        sum(KEY_BYTES[HEAD]) if spec.ratio else None,
        spec.state_width(INDEX_HEAD) if spec.has_indexer and not spec.is_v41 else None,
        sum(KEY_BYTES[INDEX_HEAD]) if spec.has_indexer else None,
    )


def is_ring(spec: AttentionSpec, cache: str) -> bool:
    return spec.is_v41 and cache == "states"


def signature(layer: Layer, batch: Tokens) -> Hashable:
    """Return a key that is equal for calls that run the same kernels, whatever their batch size."""
    return (
        layer.spec,
        batch.x.device,
        tuple(cache.shape[1:] for cache in layer.caches.present().values()),
        tuple((t.dtype, t.dim()) for t in leaves((layer, batch)) if isinstance(t, Tensor)),
    )


def leaves(nested: tuple[Any, ...]) -> list[Any]:
    """Return the fields of named tuples, and those of the tuples in them, in one list."""
    return [leaf for f in nested for leaf in (leaves(f) if isinstance(f, tuple) else (f,))]
