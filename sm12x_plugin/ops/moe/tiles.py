"""The tiles for a layer, by how many routes an expert gets, which is what fills a tile.

Every tile fits the 101,376 bytes of shared memory of sm_89 and sm_12x, and compiles for sm_12x
without spills.
"""

import math
from typing import NamedTuple

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.launch import ceil_div, next_power_of_2
from sm12x_plugin.runtime.schedules import powers_of_2

# The longest row of w2 that a decode program can hold whole.
_MOST_EARLY_INNER = 512
# About here the down GEMM's loop fills its own pipeline, and an expert's w13 outgrows L2.
_LONG_INNER = 2048
# The most columns that share a microscale.
_MX_GROUP = 32
# Fewer rows leave a product waiting for its weights, so four-bit activations would gain nothing.
_FP4_ROWS = 64
# From here on, the plain MMA takes MX operands as bfloat16.
BF16_ROWS = 16


class Tile(NamedTuple):
    m: int  # Activation rows.
    n: int  # Weight rows.
    k: int  # Columns of both in a pipeline stage.
    warps: int
    stages: int
    sweep: int = 1  # Blocks of weight rows that one program takes in turn.
    band: int = 1  # Tiles of activation rows that run side by side.
    groups: int = 1  # Scale groups in one product. Only microscaled weights have several.
    early: int = 0  # Stages of weights that decode's down kernel reads before h is ready.

    @property
    def weights_first(self) -> bool:
        return self.m < 64

    def is_sound(self, format: WeightFormat, block_scaled_mma: bool) -> bool:
        mx = format.microscaled
        if not (
            self.m in powers_of_2(1, 256)
            and self.n in powers_of_2(8, 256)
            and self.k in powers_of_2(32, 512)
            and self.warps in powers_of_2(2, 16)
            and self.stages in range(2, 9)
            and self.sweep in range(1, 65)
            and self.band in range(1, 65)
            and self.early in range(17)
            and self.groups in ((4, 8, 16) if mx else (1,))
        ):
            return False
        if not mx:
            return self.m >= 8
        if format.may_keep_activations or format.keeps_activations:
            return self.m >= 8 and self.groups * (format.group or 0) <= self.k
        # The plain MMA gives each group of a row a column, in its narrow operand.
        return self.m >= (8 if block_scaled_mma else 2) and self.groups * _MX_GROUP <= self.k


def suits_scaled_mma(format: WeightFormat, gate_up: Tile) -> bool:
    return format.may_use_scaled_mma and (not format.is_nvfp4 or gate_up.m >= _FP4_ROWS)


# The most routes an expert that it serves, the gate/up tile and the down tile.
Rung = tuple[float, tuple[Tile, Tile]]


def tile_table(spec: MoeSpec, device: Device) -> list[Rung]:
    """Return tiles for sorted routes, by routes an expert. The last rung has no bound."""
    if spec.format.may_keep_activations:
        return _four_bit_table(spec, device)
    if spec.format.microscaled:
        return (_mx_table if device.block_scaled_mma else _plain_mx_table)(spec, device)
    if spec.down_block:
        by_w13 = tile_table(spec._replace(down_block=None), device)
        by_w2 = tile_table(spec._replace(format=spec.down_format, down_block=None), device)
        return [
            (max(load, w2_load), (gate_up, down))
            for (load, (gate_up, _)), (w2_load, (_, down)) in zip(by_w13, by_w2, strict=True)
        ]
    # Only `twin_products` leaves block scales the registers for a tall tile.
    has_tall = spec.format.block in (None, (128, 128))
    return [
        _long_narrow_rung() if has_tall and spec.inner > _LONG_INNER else _narrow_rung(spec),
        (72 if has_tall else math.inf, _wide_tiles(spec, device)),
        (math.inf, _tall_tiles(spec, device)),
    ]


def small_batch_tiles(
    spec: MoeSpec, device: Device, unrounded: bool
) -> tuple[tuple[Tile, Tile], tuple[Tile, Tile]]:
    """Return the tiles for the decode kernels, and those for routes that are grouped unsorted."""
    format, sweep = spec.format, max(1, min(4, 512 // spec.inner))
    if not format.microscaled:
        group = spec.down_format.group or 128
        down = Tile(8, 128, group, 4, 3 if group == 128 else 4, sweep)
        gate_up = Tile(8, 64, 256, 4, 4 if spec.hidden > 3072 else 3)
        return _decode_tiles(spec, device), (gate_up, down)
    decode_down = _mx_decode_down(spec)
    grouped = _mx(8, 64, 256, 4, stages=4), _mx(8, 128, 128, 4, sweep=sweep)
    if unrounded or format.may_keep_activations:
        if format.is_nvfp4 or format.bits == 8:  # MXFP4's scales would then load more slowly.
            decode_down = decode_down._replace(n=max(8, decode_down.n // 2))
        decode = _mx(8, 16, 128, 4, stages=4 if format.bits < 8 else 3), decode_down
        return _regrouped(spec, *decode), _regrouped(spec, *grouped)
    if device.block_scaled_mma:
        return (_mx(8, 16, 128, 4), decode_down), grouped
    gate_up = _mx(4, 64, _line(spec, spec.hidden), 4, stages=4)
    down = Tile(4, 128, _line(spec, spec.inner), 4, 3, sweep, groups=4)
    return (Tile(2, 32, 256, 4, 3, groups=4), decode_down), (gate_up, down)


def early_tiles(
    spec: MoeSpec, device: Device, gate_up: Tile, down: Tile
) -> tuple[Tile, Tile] | None:
    """Return decode tiles that read all of w2's share while gate/up runs, if it is small enough."""
    if spec.inner > _MOST_EARLY_INNER:
        return None
    if not spec.format.microscaled:
        gate_up = _one_token_gate_up(spec, device)
    return gate_up, down._replace(early=ceil_div(spec.inner, down.k))


def _mx_table(spec: MoeSpec, device: Device) -> list[Rung]:
    """Return the rungs for the block-scaled MMA, which applies the scales itself."""
    line, down_line = _line(spec, spec.hidden), _line(spec, spec.inner)
    gate_up = _mx(64, 128, line, 8, band=_band(spec))
    down = _mx(64, 128, down_line, 8, sweep=_sweep(spec, 128, device))
    tall = _mx(128, 128, 128, 8)
    tall_down = tall if spec.inner >= _LONG_INNER else down
    return [
        (12, (_mx(16, 64, 256, 4), _mx(16, 128, down_line, 4))),
        (96, (gate_up, down)),
        (math.inf, (tall._replace(band=gate_up.band), tall_down)),
    ]


def _plain_mx_table(spec: MoeSpec, device: Device) -> list[Rung]:
    """Return the plain MMA's rungs. It keeps a sum for each row and group, so padding is dear."""
    gate_up = _mx(4, 64, _line(spec, spec.hidden), 4, stages=4)
    sweep = _sweep(spec, 64, device, longest=4)
    down = Tile(4, 64, _line(spec, spec.inner), 4, 3, sweep, groups=4)
    return [
        (4, (gate_up, down)),
        (12, bf16_tiles(16)),
        (26, bf16_tiles(32)),
        (math.inf, bf16_tiles(64, sweep)),
    ]


def _four_bit_table(spec: MoeSpec, device: Device) -> list[Rung]:
    """Return the rungs for NVFP4 and weight-only MXFP4, which keep 16-bit activations."""
    has_fp4_mma = device.block_scaled_mma and spec.format.may_use_scaled_mma
    sweep = _sweep(spec, 64, device, longest=4)
    short_sweep = _sweep(spec, 64, device, longest=8 if spec.inner <= 256 else 4)
    down = Tile(8, 64, _line(spec, spec.inner), 4, 3, short_sweep, groups=4)
    rungs: list[Rung] = [
        (4, (_mx(8, 64, 256, 4, stages=4), down)),
        (12, bf16_tiles(16)),
        (26 if has_fp4_mma else 48, bf16_tiles(32)),
    ]
    if has_fp4_mma:
        (load, (wide, down)), (_, (tall, tall_down)) = _mx_table(spec, device)[-2:]
        # A short loop is unrolled, and would then spill with longer products or the tall tile.
        wide = wide._replace(groups=4)
        # Activations of half the bytes leave it room for whole lines.
        tallest = (
            (tall._replace(k=256, groups=8), tall_down) if spec.hidden > 1024 else (wide, down)
        )
        rungs += (load, (wide, down)), (math.inf, tallest)
    else:
        rungs.append((math.inf, bf16_tiles(64, sweep)))
    return [(load, _regrouped(spec, *tiles)) for load, tiles in rungs]


def _regrouped(spec: MoeSpec, *tiles: Tile) -> tuple[Tile, Tile]:
    """Return tiles whose products are as long in the layer's groups as they were in MX's."""
    gate_up, down = (
        tile._replace(groups=tile.groups * _MX_GROUP // (spec.format.group or _MX_GROUP))
        for tile in tiles
    )
    return gate_up, down


def bf16_tiles(rows: int, sweep: int = 1) -> tuple[Tile, Tile]:
    """Return tiles for products in bfloat16. Over 64 rows gain under a tenth, and may not fit."""
    tile = _mx(min(rows, 64), 128, 128, 8 if rows >= 64 else 4)
    gate_up = tile._replace(n=64, k=256) if rows == BF16_ROWS else tile
    return gate_up, tile._replace(sweep=sweep)


def _mx_decode_down(spec: MoeSpec) -> Tile:
    slots = next_power_of_2(spec.top_k)
    return _mx(max(8, slots), max(8, 128 // slots), 128, 4)


def _mx(m: int, n: int, k: int, warps: int, stages: int = 3, **rest: int) -> Tile:
    return Tile(m, n, k, warps, stages, groups=k // _MX_GROUP, **rest)


def _line(spec: MoeSpec, columns: int) -> int:
    """Return the columns in 128 bytes of a weight row, if they tile it. Less is slower."""
    return 128 if columns % (line := spec.format.columns_in(128)) else line


def _decode_tiles(spec: MoeSpec, device: Device) -> tuple[Tile, Tile]:
    gets_one_token = spec.inner > _MOST_EARLY_INNER
    gate_up = _one_token_gate_up(spec, device) if gets_one_token else _decode_gate_up(spec)
    slots, depth = next_power_of_2(spec.top_k), 128 if spec.inner < 1024 else 256
    return gate_up, Tile(max(8, slots), max(8, 64 // slots), depth, 4, 3)


def _decode_gate_up(spec: MoeSpec) -> Tile:
    """Return decode's first tile. A short loop gains more from programs than from a third stage."""
    return Tile(8, 16, 128, 4, 2 if spec.hidden <= 3 * 8 * 128 else 3)


def _one_token_gate_up(spec: MoeSpec, device: Device) -> Tile:
    tile = _decode_gate_up(spec)
    fills_the_card = spec.top_k * ceil_div(2 * spec.inner, tile.n) >= 2 * device.sm_count
    return tile if fills_the_card else Tile(8, 8, 128, 4, 4)


def _narrow_rung(spec: MoeSpec) -> Rung:
    group = spec.format.group or 128
    return 12, (Tile(16, 64, 256, 4, 3), Tile(16, 128, group, 4, 3 if group == 128 else 4))


def _long_narrow_rung() -> Rung:
    """Return a rung for experts so large that they leave L2 before their second tile is read."""
    tile = Tile(32, 64, 256, 4, 4)
    return 24, (tile, tile)


def _wide_tiles(spec: MoeSpec, device: Device) -> tuple[Tile, Tile]:
    """Return wide tiles. With fine blocks, they span one scale or put the weights on the left."""
    if spec.format.block is None:
        down = Tile(64, 128, 128, 4, 4, sweep=_sweep(spec, 128, device, longest=4))
        return Tile(64, 128, 128, 4, 3, band=_band(spec)), down
    rows, group = spec.format.block
    gate_up = Tile(64, 64, 128, 4, 3) if rows == 32 else Tile(64, 128, 128, 8, 4)
    m, n, warps = {128: (64, 128, 8), 64: (64, 64, 4), 32: (32, 128, 4)}[rows]
    sweep = _sweep(spec, n, device, longest=4 if spec.format.block == (128, 128) else 8)
    return gate_up._replace(band=_band(spec)), Tile(m, n, group, warps, 4, sweep)


def _tall_tiles(spec: MoeSpec, device: Device) -> tuple[Tile, Tile]:
    tall = Tile(128, 128, 128, 8, 3)
    gate_up = tall._replace(band=2 * _band(spec))
    if spec.inner > _LONG_INNER and not spec.format.block:
        return gate_up, tall._replace(stages=4)
    if spec.inner >= _LONG_INNER:
        return gate_up, tall
    # A short down product is bound by its stores, and taller tiles only pad it.
    _, down = _wide_tiles(spec, device)
    sweep = _sweep(spec, down.n, device, longest=16 if spec.inner <= 256 else 8)
    return gate_up, down._replace(sweep=sweep)


def _band(spec: MoeSpec) -> int:
    return 8 if spec.inner > _LONG_INNER else 1


def _sweep(spec: MoeSpec, block_n: int, device: Device, longest: int = 8) -> int:
    """Return the longest sweep that still leaves every SM two programs."""
    if spec.inner >= _LONG_INNER:
        return 1
    blocks = ceil_div(spec.hidden, block_n)
    return max(1, min(longest, blocks, spec.experts * blocks // (2 * device.sm_count)))
