"""Which kernels and tiles serve a batch: pure functions of the shape and the device.

Every tile fits the 101,376 bytes of shared memory of sm_89 and sm_12x, and compiles for sm_12x
without spills. The thresholds count routes per expert, which is what fills a tile.
"""

import functools
from typing import NamedTuple

from sm12x_plugin.common.device import Device
from sm12x_plugin.common.launch import ceil_div, next_power_of_2
from sm12x_plugin.moe.layer import MAX_ROUTES, Shape

_MOST_DECODE_SLOTS = 16
_LONGEST_SWEEP = 8


class Tile(NamedTuple):
    m: int  # Activation rows.
    n: int  # Weight rows.
    k: int  # Columns of both in a pipeline stage.
    warps: int
    stages: int
    sweep: int = 1  # Blocks of weight rows that one program takes in turn.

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

    wide_down = Tile(64, 128, 128, 8, 4, _sweep(shape, 128, device))
    steps = [
        (tokens_at(12), False, Tile(16, 64, 256, 4, 3), Tile(16, 128, 128, 4, 3)),
        (MAX_ROUTES if shape.block else tokens_at(96), False, Tile(64, 128, 128, 8, 4), wide_down),
        # Block scales need a second accumulator, for which this tile leaves no registers.
        (MAX_ROUTES, False, Tile(128, 128, 128, 8, 3), wide_down),
    ]
    slots = next_power_of_2(shape.top_k)
    if slots <= _MOST_DECODE_SLOTS:
        down = Tile(max(8, slots), max(8, 64 // slots), 128 if shape.inner < 1024 else 256, 4, 3)
        steps.insert(0, (max(1, tokens_at(0.5)), True, Tile(8, 16, 128, 4, 3), down))

    plans: list[tuple[int, Plan]] = []
    for most, decode, gate_up, down in steps:
        if most > (plans[-1][0] if plans else 0):
            plan = Plan(decode, gate_up, down, device.block_scaled_mma, device.gemm_registers)
            plans.append((most, plan))
    return tuple(plans)


def _sweep(shape: Shape, block_n: int, device: Device) -> int:
    """The longest sweep that divides the output and still leaves every SM two programs."""
    blocks = ceil_div(shape.hidden, block_n)
    longest = min(_LONGEST_SWEEP, shape.experts * blocks // (2 * device.sm_count))
    return max(sweep for sweep in range(1, max(1, longest) + 1) if blocks % sweep == 0)
