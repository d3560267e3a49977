"""Which tiles serve a batch of attention. All fit sm_12x's shared memory without spills."""

from typing import NamedTuple

from sm12x_plugin.ops.attention.spec import BLOCK, MAX_ATTENTION_TOKENS, AttentionSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.runtime.schedules import Schedule

HEADS_A_TILE = 16
_LANES = 4


class Tile(NamedTuple):
    """A tile of one of the two launches of projections."""

    rows: int
    # Shares of K inside a program.
    lanes: int
    stages: int


class Plan(NamedTuple):
    # The tokens in a tile of the projections.
    tokens: int
    input: Tile
    query: Tile
    # The keys in a tile of the indexer's logits, and in one of attention.
    index_keys: int
    keys: int
    # The most programs that share a head's keys.
    most_splits: int

    def __str__(self) -> str:
        return f"attention-{self.tokens}x{self.keys}"

    def splits(self, spec: AttentionSpec, tokens: int, device: Device) -> int:
        """Return the programs that share a head's keys, so that every SM has one."""
        tiles = ceil_div(spec.window, self.keys) + ceil_div(spec.most_compressed, self.keys)
        room = device.sm_count // (tokens * ceil_div(spec.heads, HEADS_A_TILE))
        return max(1, min(self.most_splits, tiles, room))


def planned(spec: AttentionSpec) -> Schedule[Plan]:
    """Plan each range of batch sizes. A few tokens share K between warps, to fill every SM."""

    def in_lanes(columns: int, rows: int, stages: int) -> Tile:
        return Tile(rows, 1 if columns % (_LANES * BLOCK) else _LANES, stages)

    few = Plan(8, in_lanes(spec.hidden, 32, 3), in_lanes(spec.rank, 32, 3), 128, 32, 32)
    many = Plan(32, Tile(16, 1, 6), Tile(64, 1, 4), 256, 64, 8)
    if spec.ratio == 1:  # Without a compressor, the first projection has few rows to share out.
        few = few._replace(input=in_lanes(spec.hidden, 16, 4))
        many = many._replace(tokens=16, input=in_lanes(spec.hidden, 16, 3))
    return (
        (2, few),
        (8, few._replace(index_keys=256, keys=64, most_splits=16)),
        (MAX_ATTENTION_TOKENS, many),
    )
