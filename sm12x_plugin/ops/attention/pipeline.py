"""The launches that compute a batch of attention under a plan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.args import Layer, Matrix, Tokens
from sm12x_plugin.ops.attention.kernels import attend, indexer, project
from sm12x_plugin.ops.attention.kernels.compress import Compressing
from sm12x_plugin.ops.attention.kernels.keys import Cache
from sm12x_plugin.ops.attention.kernels.product import Weights
from sm12x_plugin.ops.attention.plan import HEADS_A_TILE, Plan, Tile
from sm12x_plugin.ops.attention.spec import FAN_OUT, HEAD, INDEX_HEAD
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import Launch, ceil_div, chain

# The largest tile of the indexer's keys, which a token's ranks are padded to.
_MOST_INDEX_KEYS = 128
_INDEX_PROGRAMS_AN_SM = 4
# A round of top-k holds all its ranks in registers.
_MOST_RANKS = 4096


class Scratch(NamedTuple):
    """What the launches hand each other. The kernels' docstrings say what each holds."""

    projected: Tensor
    low_rank: Tensor
    mean_squares: Tensor
    queries: Tensor
    partials: Tensor
    log_sums: Tensor
    attended: Tensor
    # The result of wo_a.
    by_group: Tensor
    # Where the engine keeps no states, as each key is made of one token.
    states: Any = None
    gains: Any = None
    index_queries: Any = None
    ranks: Any = None


def scratch_for(layer: Layer, x: Tensor, plan: Plan, device: Device) -> Scratch:
    spec, tokens = layer.spec, len(x)
    splits = plan.splits(spec, tokens, device)

    def new(dtype: torch.dtype, *shape: int) -> Tensor:
        return x.new_empty(size=(tokens, *shape), dtype=dtype)

    scratch = Scratch(
        new(torch.float32, spec.rank + HEAD),
        new(torch.bfloat16, spec.rank),
        new(torch.float32),
        new(torch.bfloat16, spec.heads, HEAD),
        new(torch.bfloat16, spec.heads, splits, HEAD),
        new(torch.float32, spec.heads, splits),
        new(torch.bfloat16, spec.heads, HEAD),
        new(torch.bfloat16, spec.groups, spec.output_rank),
        new(torch.float32, 1, HEAD) if spec.has_compressor and spec.ratio == 1 else None,
    )
    if not spec.has_indexer:
        return scratch
    most = layer.tables.index_keys.shape[1] * layer.caches.index_keys.shape[1]
    if spec.candidates and not spec.names_candidates:
        most = min(most, spec.candidates * FAN_OUT)
    groups = ceil_div(most, _MOST_INDEX_KEYS) * _MOST_INDEX_KEYS // indexer.LARGEST_GROUP
    return scratch._replace(
        gains=new(torch.float32, spec.index_heads),
        index_queries=new(torch.bfloat16, spec.index_heads, INDEX_HEAD),
        ranks=new(torch.int32, groups, indexer.RANKS_A_GROUP),
    )


def launches(
    layer: Layer, batch: Tokens, out: Tensor, scratch: Scratch, plan: Plan, device: Device
) -> list[Launch]:
    """Return a call's six launches. An indexer adds two, and one more if it names candidates."""
    spec, tokens, given = layer.spec, len(batch.x), _arguments(layer, batch, scratch)

    def launch(kernel: Any, programs: int, num_warps: int = 4, **own: Any) -> Launch:
        shared = {name: given[name] for name in kernel.arg_names if name not in (*own, "PDL")}
        return Launch(kernel, programs, shared | own | {"num_warps": num_warps})

    def projection(kernel: Any, rows: int, tile: Tile, others: int = 0, **own: Any) -> Launch:
        programs = others + ceil_div(tokens, plan.tokens) * ceil_div(rows, tile.rows)
        sizes = dict(BLOCK_T=plan.tokens, BLOCK_N=tile.rows, BLOCKS=tile.blocks, WARPS=tile.warps)
        own |= dict(STAGES=tile.stages, maxnreg=device.gemm_registers)
        return launch(kernel, programs, tile.warps, **sizes, **own)

    def top_k(picks: Tensor, group: int) -> Launch:
        split = min(FAN_OUT, _MOST_RANKS // (count := picks.shape[1]))
        own = dict(picks=picks, TOP_K=count, GROUP=group, SPLIT=split)
        return launch(indexer.index_top_k_kernel, tokens, 8, maxnreg=device.gemm_registers, **own)

    def output(matrix: Matrix, tile: Tile, **own: Any) -> Launch:
        groups, n, k = matrix.values.shape
        own |= dict(weights=_weights(matrix), scale_stride=matrix.scales.stride(0))
        own |= dict(GROUPS=groups, N=n, K=k)
        return projection(project.project_output_kernel, groups * n, tile, **own)

    def ahead(matrix: Matrix, spent: int) -> dict[str, Any]:
        size = min(max(0, plan.prefetch * 2**20 - spent), matrix.values.nbytes)
        return dict(ahead=matrix.values, ahead_bytes=size)

    input_rows = spec.rank + HEAD + given["STATE"] + given["INDEX_STATE"] + given["INDEX_HEADS"]
    query_rows = spec.heads * HEAD + given["INDEX_HEADS"] * INDEX_HEAD
    writers = tokens * (1 + bool(layer.compressor) + bool(layer.index_compressor))
    steps = [
        projection(project.project_input_kernel, input_rows, plan.input),
        projection(project.project_query_kernel, query_rows, plan.query, writers),
    ]
    if spec.has_indexer:
        room = ceil_div(_INDEX_PROGRAMS_AN_SM * device.sm_count, tokens)
        programs = tokens * min(given["most_keys"] // plan.index_keys, room)
        steps += [
            launch(indexer.index_logits_kernel, programs, BLOCK_N=plan.index_keys, STAGES=3),
            top_k(batch.picks, 1),
        ]
    if spec.names_candidates:
        steps.append(top_k(batch.candidates, FAN_OUT))
    programs = tokens * given["splits"] * ceil_div(spec.heads, HEADS_A_TILE)
    first, second = ahead(layer.wo_a, 0), ahead(layer.wo_b, layer.wo_a.values.nbytes)
    steps += [
        launch(attend.attend_kernel, programs, 8, BLOCK_H=HEADS_A_TILE, BLOCK_N=plan.keys),
        launch(attend.merge_kernel, tokens * spec.heads, MOST_SPLITS=plan.most_splits, **first),
        output(layer.wo_a, plan.wo_a, x=scratch.attended, out=scratch.by_group, **second),
        output(layer.wo_b, plan.wo_b, x=scratch.by_group, out=out, ahead=None, ahead_bytes=0),
    ]
    return chain(steps, device)


def _arguments(layer: Layer, batch: Tokens, scratch: Scratch) -> dict[str, Any]:
    """Return the kernels' arguments by name, but for those that depend on the plan."""
    spec, caches, tables, index = layer.spec, layer.caches, layer.tables, layer.indexer
    if scratch.states is not None:
        caches = caches._replace(states=scratch.states)
    if caches.keys is None:  # A layer without compressed keys reads none, from this.
        caches = caches._replace(keys=caches.window)

    given: dict[str, Any] = layer._asdict() | batch._asdict() | scratch._asdict()
    for name, cache, table in zip(caches._fields, caches, tables, strict=True):
        name = name.removesuffix("s")
        given[f"{name}_cache"] = None if cache is None else Cache(cache, cache.stride(0))
        given[f"{name.upper()}_ROWS"] = None if cache is None else cache.shape[1]
        given[f"{name}_table"] = table
        given[f"{name}_table_stride"] = 0 if table is None else table.stride(0)
    for prefix, each in (("", layer.compressor), ("index_", layer.index_compressor)):
        names = "state_cache", "state_table", "state_slot", "key_cache", "key_slot"
        states, rest = getattr(caches, f"{prefix}states"), (given[prefix + n] for n in names)
        given[f"{prefix}compressor"] = each and Compressing(*each, *rest)
        given[f"{prefix.upper()}STATE"] = 0 if states is None else states.shape[2]
    return given | dict(
        tokens=len(batch.x),
        splits=scratch.log_sums.shape[-1],
        qkv=_weights(layer.qkv),
        query=_weights(layer.query),
        index_query=index and _weights(index.query),
        head_weights=index and index.head_weights,
        window_stride=batch.window.stride(0),
        most_keys=index and scratch.ranks.shape[1] * indexer.LARGEST_GROUP,
        H=spec.hidden,
        RANK=spec.rank,
        HEADS=spec.heads,
        RATIO=spec.ratio,
        OVERLAP=spec.overlap,
        INDEX_HEADS=spec.index_heads * spec.has_indexer,
        TOP_K=spec.top_k,
        CANDIDATES=0 if spec.names_candidates else spec.candidates,
        PICKS_ARE_NEW=spec.has_indexer,
        EPS=spec.eps,
        HEAD_EPS=None if spec.is_v41 else spec.eps,
    )


def _weights(matrix: Matrix) -> Weights:
    scales = matrix.scales
    if matrix.is_mx and scales.dim() == matrix.values.dim():  # Viewed as swizzled ones are.
        scales = scales.unflatten(1, (-1, 4, 32))
    _, *by_row, by_column = scales.stride()
    return Weights(matrix.values, scales, by_column, *by_row)
