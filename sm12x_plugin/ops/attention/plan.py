"""Which tiles serve a batch of attention. All fit sm_12x's shared memory without spills."""

from typing import NamedTuple

from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, MAX_ATTENTION_TOKENS, AttentionSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.runtime.schedules import Schedule

HEADS_A_TILE = 16
_LANES, _ROWS_FOR_WIDE_TILES = 4, 2560


class Tile(NamedTuple):
    """A tile of one of the four launches of projections."""

    rows: int
    # Shares of K inside a program.
    lanes: int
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

    def __str__(self) -> str:
        return f"attention-{self.tokens}x{self.keys}"

    def splits(self, spec: AttentionSpec, tokens: int, device: Device) -> int:
        """Return the programs that share a head's keys, so that every SM has one."""
        tiles = ceil_div(spec.window, self.keys) + ceil_div(spec.most_compressed, self.keys)
        room = device.sm_count // (tokens * ceil_div(spec.heads, HEADS_A_TILE))
        return max(1, min(self.most_splits, tiles, room))


def planned(spec: AttentionSpec) -> Schedule[Plan]:
    """Plan each range of batch sizes. A few tokens share K between warps, to fill every SM."""

    def in_lanes(columns: int, rows: int, stages: int = 3) -> Tile:
        return Tile(2 * rows, 1, 6) if columns % (_LANES * BLOCK) else Tile(rows, _LANES, stages)

    def by_rows(columns: int, rows: int) -> Tile:
        return in_lanes(columns, 32) if rows >= _ROWS_FOR_WIDE_TILES else in_lanes(columns, 16, 4)

    inputs = spec.rank + HEAD + spec.has_compressor * spec.state_width(HEAD)
    middle = spec.groups * spec.output_rank
    outputs = by_rows(spec.heads // spec.groups * HEAD, middle), by_rows(middle, spec.hidden)
    few = Plan(8, by_rows(spec.hidden, inputs), in_lanes(spec.rank, 32), *outputs, 128, 32, 32)
    many = Plan(32, Tile(16, 1, 6), Tile(64, 1, 4), Tile(32, 1, 6), Tile(32, 1, 6), 256, 64, 8)
    if not spec.has_compressor:  # Then the first projection has few rows to share out.
        many = many._replace(tokens=16, input=in_lanes(spec.hidden, 16))
    return (
        (2, few),
        (8, few._replace(index_keys=256, keys=64, most_splits=16)),
        (MAX_ATTENTION_TOKENS, many),
    )
