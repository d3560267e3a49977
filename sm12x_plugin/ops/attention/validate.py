"""Checks that the attention kernels can read a call's tensors."""

from typing import Any

import torch

from sm12x_plugin.ops.attention.args import Compressor, Layer, Matrix, Tokens, cache_widths, is_ring
from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, INDEX_HEAD, ROPE
from sm12x_plugin.runtime.arguments import UnsupportedValueError, expect, expect_contiguous
from sm12x_plugin.runtime.dtypes import FP8, PACKED_SCALES
from sm12x_plugin.runtime.launch import ceil_div

_ALIGNMENT = 16


def validate(layer: Layer, batch: Tokens) -> None:
    """Raise UnsupportedError unless the kernels can read a call's tensors."""
    spec, device, tokens = layer.spec, batch.x.device, len(batch.x)

    def dense(name: str, tensor: Any, dtype: torch.dtype, *shape: int | str) -> None:
        expect(name, tensor, (dtype,), device, shape)
        expect_contiguous(name, tensor)

    def strided(name: str, tensor: Any, dtype: torch.dtype, *shape: int | str) -> None:
        expect(name, tensor, (dtype,), device, shape)
        expect_contiguous(f"a part of {name}", tensor[0])

    def matrix(name: str, given: Matrix, rows: int, columns: int, groups: int = 1) -> None:
        dense(name, given.values, FP8, groups, rows, columns)
        dtypes = (PACKED_SCALES,) if given.is_mx else (PACKED_SCALES, torch.float32)
        down, across = [rows // BLOCK], columns // BLOCK
        if given.is_mx:
            down = [*down, 4, BLOCK // 4] if given.scales.dim() > given.values.dim() else [rows]
        elif given.scales.dtype == PACKED_SCALES:
            across = ceil_div(across, 4)
        expect(f"{name}'s scales", given.scales, dtypes, device, (groups, *down, across))

    def compressor(given: Compressor | None, width: int) -> None:
        if given is None:
            raise UnsupportedValueError("it lacks a compressor")
        is_from_keys = spec.is_v41 and width == INDEX_HEAD
        size = (width, HEAD) if is_from_keys else (spec.state_width(width), spec.hidden)
        dense("a compressor's weight", given.weight, torch.bfloat16, *size)
        dense("a compressor's norm", given.norm, torch.bfloat16, width)
        if not spec.is_v41:
            dense("a compressor's bias", given.bias, torch.float32, spec.ratio, size[0] // 2)

    if reason := spec.why_unsupported():
        raise UnsupportedValueError(reason)
    dense("x", batch.x, torch.bfloat16, tokens, spec.hidden)
    dense("positions", batch.positions, torch.int64, tokens)
    dense("requests", batch.requests, torch.int32, tokens)
    strided("the window's slots", batch.window, torch.int32, tokens, "keys")
    dense("the window's lengths", batch.window_count, torch.int32, tokens)
    if spec.has_picks:
        dense("the indexer's picks", batch.picks, torch.int32, tokens, spec.top_k)
    if spec.candidates:
        dense("the indexer's candidates", batch.candidates, torch.int32, tokens, spec.candidates)

    dense("RoPE's table", layer.rotations, torch.float32, "positions", ROPE)
    matrix("the input projection", layer.qkv, spec.rank + HEAD, spec.hidden)
    matrix("the query's projection", layer.query, spec.heads * HEAD, spec.rank)
    matrix("wo_a", layer.wo_a, spec.output_rank, spec.heads // spec.groups * HEAD, spec.groups)
    matrix("wo_b", layer.wo_b, spec.hidden, spec.groups * spec.output_rank)
    dense("the query's norm", layer.query_norm, torch.bfloat16, spec.rank)
    dense("the key's norm", layer.key_norm, torch.bfloat16, HEAD)
    dense("the sink", layer.sink, torch.float32, spec.heads)
    if spec.has_compressor:
        compressor(layer.compressor, HEAD)
    if indexer := layer.indexer:
        heads = spec.index_heads
        matrix("the indexer's query", indexer.query, heads * INDEX_HEAD, spec.rank)
        dense("the indexer's weights", indexer.head_weights, torch.bfloat16, heads, spec.hidden)
        if spec.has_compressor:
            compressor(indexer.compressor, INDEX_HEAD)

    for name, width in cache_widths(spec).present().items():
        cache, table, slots = (getattr(t, name) for t in (layer.caches, layer.tables, batch.slots))
        title = f"the {name.replace('_', ' ')} cache"
        dtype = torch.float32 if name.endswith("states") else torch.uint8
        strided(title, cache, dtype, "pages", "rows", width)
        if cache.data_ptr() % _ALIGNMENT or cache.stride(0) % _ALIGNMENT:
            raise UnsupportedValueError(f"the pages of {title} are not aligned")
        if name != "window" and not is_ring(spec, name):
            strided(f"the block table of {title}", table, torch.int32, "requests", "pages")
        if name == "window" or spec.has_compressor:
            dense(f"the slot mapping of {title}", slots, torch.int64, tokens)
