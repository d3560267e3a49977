"""Which kernels and tiles serve a batch: pure functions of the shape and the device.

Every tile fits the 101,376 bytes of shared memory of sm_89 and sm_12x, and compiles for sm_12x
without spills. The thresholds count routes per expert, which is what fills a tile.
"""

import functools
from typing import NamedTuple

from sm12x_plugin.common.device import Device
from sm12x_plugin.common.launch import ceil_div, next_power_of_2
from sm12x_plugin.common.limits import MAX_ROUTES
from sm12x_plugin.moe.layer import Shape

_MOST_DECODE_SLOTS = 16
_LONGEST_SWEEP = 8
# About here the down GEMM's loop fills its own pipeline, and an expert's w13 outgrows L2.
_LONG_INNER = 2048


class Tile(NamedTuple):
    m: int  # Activation rows.
    n: int  # Weight rows.
    k: int  # Columns of both in a pipeline stage.
    warps: int
    stages: int
    sweep: int = 1  # Blocks of weight rows that one program takes in turn.
    band: int = 1  # Tiles of activation rows that run side by side.

    @property
    def weights_first(self) -> bool:
        return self.m < 64


class Plan(NamedTuple):
    decode: bool
    gate_up: Tile
    down: Tile
    block_scaled_mma: bool
    registers: int | None

    def __str__(self) -> str:
        path = "decode" if self.decode else f"prefill-{self.gate_up.m}"
        return f"{path}/scaled-mma" if self.block_scaled_mma else path


def plan_for(shape: Shape, tokens: int, device: Device) -> Plan:
    return next(plan for most, plan in schedule(shape, device) if tokens <= most)


def reachable_plans(shape: Shape, device: Device) -> list[Plan]:
    return [plan for _, plan in schedule(shape, device)]


@functools.cache
def schedule(shape: Shape, device: Device) -> tuple[tuple[int, Plan], ...]:
    """Each plan, after the most tokens that it serves, in rising order."""

    def tokens_at(routes_per_expert: float) -> int:
        return int(routes_per_expert * (shape.global_experts or shape.experts) / shape.top_k)

    # Decode's down kernel spends as long on a remote route as on a local one.
    all_local = (shape.global_experts or 0) <= shape.experts
    decode_tokens = max(1, tokens_at(0.5)) if all_local else 1
    steps = [
        (decode_tokens if shape.top_k <= _MOST_DECODE_SLOTS else 0, True, _decode_tiles(shape)),
        (tokens_at(12), False, _narrow_tiles(shape)),
        # Block scales need a second accumulator, for which the tall tiles leave no registers.
        (MAX_ROUTES if shape.block else tokens_at(96), False, _wide_tiles(shape, device)),
        (MAX_ROUTES, False, _tall_tiles(shape, device)),
    ]
    plans: list[tuple[int, Plan]] = []
    for most, decode, tiles in steps:
        if most > (plans[-1][0] if plans else 0):
            plan = Plan(decode, *tiles, device.block_scaled_mma, device.gemm_registers)
            plans.append((most, plan))
    return tuple(plans)


# Each of these returns the gate/up tile and the down tile.


def _decode_tiles(shape: Shape) -> tuple[Tile, Tile]:
    slots = next_power_of_2(shape.top_k)
    depth = 128 if shape.inner < 1024 else 256
    return Tile(8, 16, 128, 4, 3), Tile(max(8, slots), max(8, 64 // slots), depth, 4, 3)


def _narrow_tiles(shape: Shape) -> tuple[Tile, Tile]:
    group = shape.block[1] if shape.block else 128
    return Tile(16, 64, 256, 4, 3), Tile(16, 128, group, 4, 3 if group == 128 else 4)


def _wide_tiles(shape: Shape, device: Device) -> tuple[Tile, Tile]:
    """Finer blocks get tiles that span one scale, or else make the weights the left operand."""
    rows, group = shape.block or (128, 128)
    gate_up = Tile(64, 64, 128, 4, 3) if rows == 32 else Tile(64, 128, 128, 8, 4)
    m, n, warps = {128: (64, 128, 8), 64: (64, 64, 4), 32: (32, 128, 4)}[rows]
    down = Tile(m, n, group, warps, 4, sweep=_sweep(shape, n, device))
    return gate_up._replace(band=8 if shape.inner > _LONG_INNER else 1), down


def _tall_tiles(shape: Shape, device: Device) -> tuple[Tile, Tile]:
    gate_up, down = _wide_tiles(shape, device)
    tall = Tile(128, 128, 128, 8, 3)
    return tall._replace(band=gate_up.band), tall if shape.inner >= _LONG_INNER else down


def _sweep(shape: Shape, block_n: int, device: Device) -> int:
    """The longest sweep that divides the output and still leaves every SM two programs."""
    if shape.inner >= _LONG_INNER:
        return 1
    blocks = ceil_div(shape.hidden, block_n)
    longest = min(_LONGEST_SWEEP, shape.experts * blocks // (2 * device.sm_count))
    return max(sweep for sweep in range(1, max(1, longest) + 1) if blocks % sweep == 0)
