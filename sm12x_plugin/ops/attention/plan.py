"""Which tiles serve a batch of attention. All fit sm_12x's shared memory without spills."""

from typing import NamedTuple

from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, MAX_ATTENTION_TOKENS, AttentionSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.runtime.schedules import Schedule

HEADS_A_TILE = 16
# A matrix with fewer rows gives an SM only one program, which then needs more warps.
_MANY_ROWS = 2560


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

    def fitting(columns: int, *tiles: Tile) -> Tile:
        return next((t for t in tiles if columns % (t.blocks * BLOCK) == 0), Tile(32, 1, 4, 6))

    def for_few(rows: int, columns: int) -> Tile:
        tiles = Tile(16, 4, 8, 4), Tile(16, 2, 4, 6)
        return fitting(columns, *tiles[rows >= _MANY_ROWS :])

    def for_many(rows: int, columns: int) -> Tile:
        is_wide = rows >= _MANY_ROWS or tokens < MAX_ATTENTION_TOKENS
        return fitting(columns, Tile(32 if is_wide else 16, 2, 8, 4))

    inputs = spec.rank + HEAD + spec.has_compressor * spec.state_width(HEAD), spec.hidden
    middle = spec.groups * spec.output_rank
    outputs = (middle, spec.heads // spec.groups * HEAD), (spec.hidden, middle)
    query = fitting(spec.rank, Tile(32, 2, 4, 4))
    few = Plan(8, for_few(*inputs), query, for_few(*outputs[0]), for_few(*outputs[1]), 64, 32, 32)
    # Without a compressor the first projection has few rows to share out, so it splits the tokens.
    tokens = MAX_ATTENTION_TOKENS // (1 if spec.has_compressor else 2)
    first = Tile(16, 1, 4, 8) if spec.has_compressor else for_many(*inputs)
    last = for_many(*outputs[0]), for_many(*outputs[1])
    return (
        (2, few),
        (8, few._replace(index_keys=128, keys=64, most_splits=16)),
        (MAX_ATTENTION_TOKENS, Plan(tokens, first, Tile(64, 1, 4, 4), *last, 128, 64, 8)),
    )
