"""Which kernels and tiles serve a batch: pure functions of the shape and the device."""

import functools
from typing import NamedTuple

from sm12x_plugin.core.layers import MAX_ROUTES, MX_BLOCK
from sm12x_plugin.moe.args import Shape
from sm12x_plugin.moe.tiles import Tile, early_tiles, plain_mx_tiles, tile_table
from sm12x_plugin.runtime.device import Device, allows
from sm12x_plugin.runtime.launch import next_power_of_2
from sm12x_plugin.runtime.schedules import Schedule, plan_at, plans_up_to, with_tuning

_MOST_DECODE_SLOTS = 16
# More keep the memory busy as it is.
_MOST_EARLY_TOKENS = 2


class Plan(NamedTuple):
    decode: bool
    gate_up: Tile
    down: Tile
    block_scaled_mma: bool
    registers: int | None

    def __str__(self) -> str:
        decode = "decode-early" if self.down.early else "decode"
        path = decode if self.decode else f"prefill-{self.gate_up.m}"
        return f"{path}/scaled-mma" if self.block_scaled_mma else path

    def plain(self) -> "Plan":
        """What stands in for this plan where the block-scaled MMA fails."""
        plan = self._replace(block_scaled_mma=False)
        if self.block_scaled_mma and self.down.groups > 1 and not self.decode:
            gate_up, down = plain_mx_tiles()
            return plan._replace(gate_up=gate_up, down=down)
        return plan

    def is_sound(self, shape: Shape, device: Device, most_tokens: int) -> bool:
        """Whether the kernels compute it rightly. It may still be too large for the card."""
        tiles, mx = (self.gate_up, self.down), shape.block == MX_BLOCK
        if not (
            allows(device, self.block_scaled_mma, self.registers)
            and all(tile.is_sound(mx, self.block_scaled_mma) for tile in tiles)
            and (self.gate_up.sweep, self.gate_up.early) == (1, 0)
        ):
            return False
        if not self.decode:
            return min(tile.n for tile in tiles) >= 16 and not self.down.early
        return (
            next_power_of_2(shape.top_k) <= self.down.m
            and all(tile.weights_first and tile.sweep == tile.band == 1 for tile in tiles)
            # These kernels' offsets into the activations are 32-bit.
            and most_tokens * max(shape.hidden, shape.top_k * shape.inner) < 2**31
        )

    def stage_bytes(self, shape: Shape) -> int:
        """The operands that the hungrier kernel keeps in flight: a floor on its shared memory."""
        lanes, slots = (self.gate_up.m, next_power_of_2(shape.top_k)) if self.decode else (1, 1)
        return max(
            (tile.stages - 1)
            * tile.k
            * (tile.m + stacked * tile.n // (2 if shape.packed else 1))
            # A loop of one step has no pipeline.
            * (columns > tile.k * dealt)
            for tile, stacked, dealt, columns in (
                (self.gate_up, lanes, lanes, shape.hidden),
                (self.down, slots, 1, shape.inner),
            )
        )


def plan_for(shape: Shape, tokens: int, device: Device) -> Plan:
    return plan_at(schedule(shape, device), tokens)


def reachable_plans(shape: Shape, device: Device) -> list[Plan]:
    return plans_up_to(schedule(shape, device))


@functools.cache
def schedule(shape: Shape, device: Device) -> Schedule[Plan]:
    def tokens_at(routes_per_expert: float) -> int:
        experts = shape.global_experts or shape.experts
        return int(min(MAX_ROUTES, routes_per_expert * experts / shape.top_k))

    # Decode's down kernel spends as long on a remote route as on a local one.
    all_local = (shape.global_experts or 0) <= shape.experts
    (load, tiles), *sorted_steps = tile_table(shape, device)
    decode_tokens = max(1, tokens_at(load)) if all_local else 1
    steps = []
    if shape.top_k <= _MOST_DECODE_SLOTS:
        if early := early_tiles(shape, device, *tiles):
            steps.append((min(_MOST_EARLY_TOKENS, decode_tokens), True, early))
        steps.append((decode_tokens, True, tiles))
    steps += [(tokens_at(load), False, tiles) for load, tiles in sorted_steps]
    plans: list[tuple[int, Plan]] = []
    for most, decode, tiles in steps:
        if most > (plans[-1][0] if plans else 0):
            plan = Plan(decode, *tiles, device.block_scaled_mma, device.gemm_registers)
            plans.append((most, plan))
    return with_tuning(tuple(plans), shape, device)
