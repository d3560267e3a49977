"""The launches that compute a batch of attention under a plan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.args import Attended, Layer, Matrix, Tokens
from sm12x_plugin.ops.attention.kernels import attend, indexer, project
from sm12x_plugin.ops.attention.kernels.keys import Cache
from sm12x_plugin.ops.attention.plan import HEADS_A_TILE, Plan, Tile
from sm12x_plugin.ops.attention.spec import HEAD, INDEX_HEAD
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain

# The largest tile of the indexer's keys, which a token's ranks are padded to.
_MOST_INDEX_KEYS = 256
_INDEX_PROGRAMS_AN_SM = 4


class Scratch(NamedTuple):
    """What the launches hand each other. The kernels' docstrings say what each holds."""

    projected: Tensor
    low_rank: Tensor
    head_eps: Tensor
    queries: Tensor
    partials: Tensor
    log_sums: Tensor
    gains: Tensor | None = None
    index_queries: Tensor | None = None
    ranks: Tensor | None = None


def scratch_for(layer: Layer, x: Tensor, plan: Plan, device: Device) -> Scratch:
    spec, tokens = layer.spec, len(x)
    splits = plan.splits(spec, tokens, device)
    table = [
        (torch.float32, (spec.rank + HEAD,)),
        (torch.bfloat16, (spec.rank,)),
        (torch.float32, ()),
        (torch.bfloat16, (spec.heads, HEAD)),
        (torch.bfloat16, (spec.heads, splits, HEAD)),
        (torch.float32, (spec.heads, splits)),
    ]
    if layer.indexer:
        keys, pages = layer.indexer.compressor[-2:]
        most = ceil_div(pages.shape[1] * keys.shape[1], _MOST_INDEX_KEYS) * _MOST_INDEX_KEYS
        table += [
            (torch.float32, (spec.index_heads,)),
            (torch.bfloat16, (spec.index_heads, INDEX_HEAD)),
            (torch.int32, (most // indexer.LARGEST_GROUP, indexer.RANKS_A_GROUP)),
        ]
    return Scratch(*(x.new_empty(size=(tokens, *shape), dtype=dtype) for dtype, shape in table))


def launches(
    layer: Layer, batch: Tokens, out: Attended, scratch: Scratch, plan: Plan, device: Device
) -> list[Launch]:
    """Return a call's four launches, or six with an indexer."""
    spec, tokens, given = layer.spec, len(batch.x), _arguments(layer, batch, out, scratch)

    def launch(kernel: Any, programs: int, num_warps: int = 4, **own: int) -> Launch:
        shared = {name: given[name] for name in kernel.arg_names if name not in (*own, "PDL")}
        return Launch(kernel, programs, shared | own | {"num_warps": num_warps})

    def projection(kernel: Any, rows: int, tile: Tile, others: int = 0) -> Launch:
        programs = others + ceil_div(tokens, plan.tokens) * ceil_div(rows, tile.rows)
        sizes = dict(BLOCK_T=plan.tokens, BLOCK_N=tile.rows, LANES=tile.lanes, STAGES=tile.stages)
        return launch(kernel, programs, **sizes)

    index_heads = spec.index_heads * spec.has_indexer
    input_rows = spec.rank + HEAD + sum(len(c.weight) for c in layer.compressors) + index_heads
    query_rows = spec.heads * HEAD + index_heads * INDEX_HEAD
    writers = tokens * (1 + len(layer.compressors))
    steps = [
        projection(project.project_input_kernel, input_rows, plan.input),
        projection(project.project_query_kernel, query_rows, plan.query, writers),
    ]
    if spec.has_indexer:
        room = ceil_div(_INDEX_PROGRAMS_AN_SM * device.sm_count, tokens)
        programs = tokens * min(given["most_keys"] // plan.index_keys, room)
        steps += [
            launch(indexer.index_logits_kernel, programs, BLOCK_N=plan.index_keys, STAGES=3),
            launch(indexer.index_top_k_kernel, tokens, 8),
        ]
    programs = tokens * given["splits"] * ceil_div(spec.heads, HEADS_A_TILE)
    steps += [
        launch(attend.attend_kernel, programs, 8, BLOCK_H=HEADS_A_TILE, BLOCK_N=plan.keys),
        launch(attend.merge_kernel, tokens * spec.heads, MOST_SPLITS=plan.most_splits),
    ]
    return chain(steps, device)


def _arguments(layer: Layer, batch: Tokens, out: Attended, scratch: Scratch) -> dict[str, Any]:
    """Return the kernels' arguments by name, but for those that depend on the plan."""
    spec, main, index = layer.spec, layer.compressor, layer.indexer and layer.indexer.compressor
    given: dict[str, Any] = layer._asdict() | batch._asdict() | out._asdict() | scratch._asdict()
    # A layer without compressed keys reads none, from these.
    keys, compressed = main.keys if main else layer.window, batch.window
    if main:
        compressed = out.picks if index else batch.compressed  # type: ignore[assignment]
    given |= dict(
        tokens=len(batch.x),
        splits=scratch.log_sums.shape[-1],
        qkv=_weights(layer.qkv),
        query=_weights(layer.query),
        index_query=layer.indexer and _weights(layer.indexer.query),
        head_weights=layer.indexer and layer.indexer.head_weights,
        window_cache=_cache(layer.window),
        window_stride=batch.window.stride(0),
        key_cache=_cache(keys),
        compressed=compressed,
        compressed_stride=compressed.stride(0),
        value_stride_t=out.values.stride(0),
        value_stride_g=out.values.stride(1),
        **dict(zip((f"scale_stride_{axis}" for axis in "tgk"), out.scales.stride(), strict=True)),
        H=spec.hidden,
        RANK=spec.rank,
        HEADS=spec.heads,
        GROUPS=spec.groups,
        RATIO=spec.ratio,
        OVERLAP=spec.overlap,
        INDEX_HEADS=spec.index_heads,
        TOP_K=spec.top_k,
        EPS=spec.eps,
        WINDOW_ROWS=layer.window.shape[1],
    )
    slots = iter(batch.slots)
    for prefix, each in (("", main), ("index_", index)):
        given[f"{prefix}compressor"] = None
        if each:
            state_slot, key_slot = next(slots)
            given[f"{prefix}compressor"] = project.Compressing(
                *each[:3],
                _cache(each.states),
                each.state_table,
                state_slot,
                _cache(each.keys),
                key_slot,
            )
        given[f"{prefix}state_table_stride"] = each and each.state_table.stride(0)
        given[f"{prefix.upper()}STATE_ROWS"] = each and each.states.shape[1]
        given[f"{prefix.upper()}KEY_ROWS"] = (each.keys if each else keys).shape[1]
    if main and index and scratch.ranks is not None:
        given |= dict(
            key_table=main.key_table,
            key_table_stride=main.key_table.stride(0),
            index_cache=_cache(index.keys),
            index_table=index.key_table,
            index_table_stride=index.key_table.stride(0),
            most_keys=scratch.ranks.shape[1] * indexer.LARGEST_GROUP,
        )
    return given


def _weights(matrix: Matrix) -> project.Weights:
    return project.Weights(*matrix, *matrix.scales.stride())


def _cache(tensor: Tensor) -> Cache:
    return Cache(tensor, tensor.stride(0))
