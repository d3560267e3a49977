"""Kernels that read the routing: which routes are live, their order by expert, their sum."""

import triton
import triton.language as tl

from sm12x_plugin.kernels.pdl import await_previous, release_next

_INFINITY = tl.constexpr(float("inf"))
_ROUTES_AT_ONCE = tl.constexpr(128)

# Engines pass slices of these, and a new alignment must not mean a new compilation.
ROUTING_TENSORS = ["ids", "expert_map", "router_weights"]


@triton.jit
def local_expert(
    ids: tl.tensor,
    route: tl.tensor,
    mask: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
) -> tl.tensor:
    """Return the expert that each route reads here, or -1: padding, remote or out of range."""
    expert = tl.load(ids + route, mask=mask, other=-1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, mask=(expert >= 0) & (expert < num_ids), other=-1)
    return tl.where((expert >= 0) & (expert < num_experts), expert, -1).to(tl.int32)


@triton.jit
def tile_of_route(
    route: tl.tensor,
    routes: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the expert, the routes and the count of the tile that starts at this route.

    An expert's routes fill its tiles in their own order. The count is 0 if none starts here.
    """
    expert = local_expert(ids, route, route < routes, expert_map, num_ids, num_experts)
    earlier, count = 0, 0
    for first in range(0, routes, _ROUTES_AT_ONCE):
        other = first + tl.arange(0, _ROUTES_AT_ONCE)
        same = local_expert(ids, other, other < routes, expert_map, num_ids, num_experts) == expert
        # One reduction gives both counts, as the halves of a word.
        both = tl.sum(tl.where(same, tl.where(other < route, 1 << 16, 1), 0))
        earlier, count = earlier + (both >> 16), count + (both & 0xFFFF)
    count = tl.where((expert >= 0) & (earlier % BLOCK_M == 0), tl.minimum(count, BLOCK_M), 0)

    # Most tiles have only their first route, and so skip the search for the others.
    slot = tl.arange(0, BLOCK_M)
    tile, found = tl.where(slot == 0, route, 0), 1
    for first in range(route + 1, tl.where(count > 1, routes, 0), _ROUTES_AT_ONCE):
        other = first + tl.arange(0, _ROUTES_AT_ONCE)
        same = local_expert(ids, other, other < routes, expert_map, num_ids, num_experts) == expert
        place = tl.where(same, found + tl.cumsum(same.to(tl.int32)) - 1, -1)
        tile += tl.sum(tl.where(place[None, :] == slot[:, None], other[None, :], 0), axis=1)
        found += tl.sum(same.to(tl.int32))
    return expert.to(tl.int64), tile, count


@triton.jit(
    do_not_specialize=["rows", "num_ids", "num_experts"],
    do_not_specialize_on_alignment=ROUTING_TENSORS,
)
def live_maxima_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    maxima: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    WIDTH: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROUTES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store each program's largest magnitude, over the finite rows that have a live route."""
    release_next(PDL)
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    slot = tl.arange(0, BLOCK_ROUTES)[None, :]
    largest = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    await_previous(PDL)
    for first in range(tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS))[:, None]
        routed = (row < rows) & (slot < ROUTES_PER_ROW)
        route = row * ROUTES_PER_ROW + slot
        expert = local_expert(ids, route, routed, expert_map, num_ids, num_experts)
        live = tl.max(expert, axis=1, keep_dims=True) >= 0
        pointers = source + row.to(tl.int64) * source_stride + column
        x = tl.load(pointers, mask=(row < rows) & (column < WIDTH), other=0.0).to(tl.float32)
        # A NaN fails both comparisons.
        most = tl.max(tl.where(tl.abs(x) < _INFINITY, tl.abs(x), _INFINITY), axis=1, keep_dims=True)
        largest = tl.maximum(largest, tl.where(live & (most < _INFINITY), most, 0.0))
    tl.store(maxima + tl.program_id(0), tl.max(largest))


@triton.jit(
    do_not_specialize=["routes", "num_ids", "num_experts"],
    do_not_specialize_on_alignment=ROUTING_TENSORS,
)
def sort_kernel(
    order: tl.tensor,
    bounds: tl.tensor,
    routes: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """List the live routes by expert: expert e has order[bounds[e]:bounds[e + 1]].

    One program an expert. Each lane counts the matches in its own stripe of the routes, so
    one scan gives every lane a private run of `order`, with no atomics and nothing to clear.
    """
    release_next(PDL)
    mine = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    matches = tl.zeros((BLOCK,), tl.int32)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, routes, BLOCK):
        route = first + lane
        expert = local_expert(ids, route, route < routes, expert_map, num_ids, num_experts)
        matches += (expert == mine).to(tl.int32)
        earlier += ((expert >= 0) & (expert < mine)).to(tl.int32)
    start = tl.sum(earlier)
    count = tl.sum(matches)
    position = start + tl.cumsum(matches) - matches

    await_previous(PDL)
    tl.store(bounds, 0, mask=mine == 0)
    tl.store(bounds + mine + 1, start + count)
    for first in range(0, tl.where(count > 0, routes, 0), BLOCK):
        route = first + lane
        expert = local_expert(ids, route, route < routes, expert_map, num_ids, num_experts)
        tl.store(order + position, route, mask=expert == mine)
        position += (expert == mine).to(tl.int32)


@triton.jit(
    do_not_specialize=["num_ids", "num_experts"], do_not_specialize_on_alignment=ROUTING_TENSORS
)
def combine_kernel(
    route_outputs: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    output_scale: tl.tensor,
    addend: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_ids: tl.tensor,
    num_experts: tl.tensor,
    slab_start: tl.tensor,
    slab_width: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum each token's live routes in slot order, over one slab of columns, and `addend`."""
    blocks = tl.cdiv(slab_width, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = (column < slab_width) & (slab_start + column < HIDDEN)
    total = tl.zeros((BLOCK,), tl.float32)
    await_previous(PDL)
    for slot in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 16)):
        route = token * TOP_K + slot
        live = local_expert(ids, route, True, expert_map, num_ids, num_experts) >= 0
        pointers = route_outputs + route * slab_width + column
        total += tl.load(pointers, mask=live & inside, other=0.0).to(tl.float32)
    if output_scale is not None:
        total *= output_scale
    if addend is not None:
        total += tl.load(addend + token * HIDDEN + slab_start + column, mask=inside)
    tl.store(out + token * out_stride + slab_start + column, total, mask=inside)
