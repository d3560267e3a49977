"""Which tile and which split of K serve a batch: pure functions of the shape and the device.

Every tile fits the 101,376 bytes of shared memory of sm_89 and sm_12x, and compiles for them
without spills. A small batch is a matter of streaming the weights, so K is split until every SM
has a share of them.
"""

import functools
from typing import NamedTuple

from sm12x_plugin.common.device import Device, allows
from sm12x_plugin.common.launch import ceil_div, next_power_of_2
from sm12x_plugin.common.limits import MAX_LINEAR_ROWS
from sm12x_plugin.common.schedules import Schedule, plan_at, plans_up_to, powers_of_2, with_tuning
from sm12x_plugin.linear.call import Shape

_MOST_PARTS = 16
# Summing the parts takes another launch, which two parts do not earn back.
_FEWEST_PARTS = 3
_MOST_PARTIAL_BYTES = 64 * 2**20


class Plan(NamedTuple):
    m: int  # Tokens in a tile.
    n: int  # Weight rows in a tile.
    k: int  # Columns of each lane in a pipeline stage.
    warps: int
    stages: int
    lanes: int = 1  # Shares of K inside a program.
    parts: int = 1  # Shares of K between programs.
    band: int = 1  # Tiles of tokens that run side by side.
    registers: int | None = None
    block_scaled_mma: bool = False

    def span(self, columns: int) -> int:
        """The columns of K in a part: a whole number of pipeline stages."""
        step = self.k * self.lanes
        return ceil_div(columns, self.parts * step) * step

    def __str__(self) -> str:
        split = self.lanes * self.parts
        name = f"{self.m}x{self.n}/split-{split}" if split > 1 else f"{self.m}x{self.n}"
        return f"{name}/scaled-mma" if self.block_scaled_mma else name

    def plain(self) -> "Plan":
        """What stands in for this plan where the block-scaled MMA fails."""
        return self._replace(block_scaled_mma=False)

    def is_sound(self, shape: Shape, device: Device, most_tokens: int) -> bool:
        """Whether the kernels compute it rightly. It may still be too large for the card."""
        return (
            allows(device, self.block_scaled_mma, self.registers)
            and self.lanes in powers_of_2(1, 32)
            and self.m in powers_of_2(8 // self.lanes, 256 // self.lanes)
            and self.n in powers_of_2(16 // self.lanes, 256 // self.lanes)
            and self.k in powers_of_2(shape.block[1], 512)
            and self.warps in powers_of_2(2, 16)
            and self.stages in range(2, 9)
            and self.parts in range(1, 2 * _MOST_PARTS + 1)
            and self.band in range(1, 65)
            and (self.parts == 1 or 4 * self.parts * most_tokens * shape.n <= _MOST_PARTIAL_BYTES)
        )

    def stage_bytes(self, shape: Shape) -> int:
        """The operands that the kernel keeps in flight: a floor on its shared memory."""
        has_pipeline = self.span(shape.k) > self.k * self.lanes
        return has_pipeline * (self.stages - 1) * self.k * self.lanes * (self.m + self.n)


def plan_for(shape: Shape, tokens: int, device: Device) -> Plan:
    return plan_at(schedule(shape, device), tokens)


def reachable_plans(shape: Shape, device: Device, tokens: int | None = None) -> list[Plan]:
    """For batches of up to `tokens`."""
    return plans_up_to(schedule(shape, device), tokens)


@functools.cache
def schedule(shape: Shape, device: Device) -> Schedule[Plan]:
    single, wide = _single_token(shape), _wide(shape)
    # The wide tile takes over once it gives each SM a program and a half.
    too_few = max(128, 3 * device.sm_count * wide.m // (2 * _strips(shape, wide.n)))
    steps = [
        (single.m, single),
        (16, _narrow(shape, device)),
        *((most, _square(shape, most, device)) for most in (128, min(512, too_few), too_few)),
        (MAX_LINEAR_ROWS, wide),
    ]
    plans: dict[Plan, int] = {}
    for most, plan in steps:
        # On sm_89 these tiles spill under any limit, and not without one.
        unlimited = device.capability == (8, 9)
        registers = None if unlimited else device.gemm_registers or plan.registers
        plans[plan._replace(registers=registers, block_scaled_mma=device.block_scaled_mma)] = most
    return with_tuning(tuple((most, plan) for plan, most in plans.items()), shape, device)


def _single_token(shape: Shape) -> Plan:
    """Lanes fill the MMA's columns that one token leaves empty. A short K has room for tokens."""
    lanes = min(16, next_power_of_2(ceil_div(shape.k, 128)))
    return Plan(max(1, 8 // lanes), 64 // lanes, 128, 4, 3, lanes)


def _narrow(shape: Shape, device: Device) -> Plan:
    wanted = min(device.sm_count // _strips(shape, 64), shape.k // 512)
    if wanted > 4:
        return Plan(16, 64, 128, 4, 5, parts=min(_MOST_PARTS, wanted))
    lanes = next_power_of_2(max(1, wanted))
    return Plan(16, 64 // lanes, 128, 4, 5, lanes)


def _square(shape: Shape, tokens: int, device: Device) -> Plan:
    tiles = ceil_div(tokens, 64) * _strips(shape, 64)
    parts = min(_MOST_PARTS, 2 * device.sm_count // tiles, shape.k // 896)
    return Plan(64, 64, 128, _warps(shape), 5, parts=parts if parts >= _FEWEST_PARTS else 1)


def _wide(shape: Shape) -> Plan:
    """The register limits fit three programs, or two, on an SM that has the shared memory."""
    if shape.block != (128, 128) or shape.k % 16:
        # Finer scales and narrower loads take the registers that a larger tile would need.
        return Plan(64, 64, 128, _warps(shape), 3, band=16)
    if 0 < shape.n % 128 <= 64:
        return Plan(128, 64, 128, 8, 4, registers=128)
    return Plan(64, 128, 128, 4, 3, band=16, registers=168)


def _warps(shape: Shape) -> int:
    """Rows that are not 16-byte aligned load in narrow pieces, each with an address to keep."""
    return 8 if shape.k % 16 else 4


def _strips(shape: Shape, rows: int) -> int:
    return shape.groups * ceil_div(shape.n, rows)
