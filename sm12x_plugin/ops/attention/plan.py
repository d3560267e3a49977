"""Which tiles serve a batch of attention. All fit sm_12x's shared memory without spills."""

from typing import NamedTuple

from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, MAX_ATTENTION_TOKENS, AttentionSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.runtime.schedules import Schedule

HEADS_A_TILE = 16
_ROWS_FOR_WIDE_TILES = 4096


class Tile(NamedTuple):
    """A tile of one of the four launches of projections."""

    rows: int
    # The blocks of K in a step.
    blocks: int
    warps: int
    stages: int


class Plan(NamedTuple):
    # The tokens in a tile of the projections.
    tokens: int
    input: Tile
    query: Tile
    wo_a: Tile
    wo_b: Tile
    # The keys in a tile of the indexer's logits, and in one of attention.
    index_keys: int
    keys: int
    # The most programs that share a head's keys.
    most_splits: int
    # The MiB of the output's projections that L2 fetches ahead, while attention runs.
    prefetch: int = 0
    knob: int = 0
    top_warps: int = 8

    def __str__(self) -> str:
        return f"attention-{self.tokens}x{self.keys}" + f"/prefetch-{self.prefetch}" * bool(
            self.prefetch
        )

    def splits(self, spec: AttentionSpec, tokens: int, device: Device) -> int:
        """Return the programs that share a head's keys, so that every SM has one."""
        tiles = ceil_div(spec.window, self.keys) + ceil_div(spec.most_compressed, self.keys)
        room = device.sm_count // (tokens * ceil_div(spec.heads, HEADS_A_TILE))
        return max(1, min(self.most_splits, tiles, room))


def planned(spec: AttentionSpec) -> Schedule[Plan]:
    """Plan each range of batch sizes. A few tokens share K between warps, to fill every SM."""

    def tile(columns: int, rows: int, blocks: int, stages: int) -> Tile:
        while columns % (blocks * BLOCK):
            blocks, stages = blocks // 2, stages + 1
        return Tile(rows, blocks, 8 if blocks > 1 else 4, stages)

    def by_rows(columns: int, rows: int) -> Tile:
        return tile(columns, 32, 4, 3) if rows >= _ROWS_FOR_WIDE_TILES else tile(columns, 16, 4, 4)

    width, middle = spec.heads // spec.groups * HEAD, spec.groups * spec.output_rank
    outputs = by_rows(width, middle), by_rows(middle, spec.hidden)
    query = tile(spec.rank, 32, 4, 3)._replace(warps=4)
    few = Plan(8, tile(spec.hidden, 16, 4, 4), query, *outputs, 64, 32, 32)
    outputs = tile(width, 32, 2, 4), tile(middle, 32, 2, 4)
    many = Plan(32, Tile(16, 1, 4, 8), Tile(64, 1, 4, 4), *outputs, 64, 64, 8)
    if not spec.has_compressor:  # Then the first projection has few rows to share out.
        many = many._replace(tokens=16, input=tile(spec.hidden, 32, 2, 4))
    return (
        (2, few),
        (8, few._replace(index_keys=128, keys=64, most_splits=16)),
        (MAX_ATTENTION_TOKENS, many),
    )
