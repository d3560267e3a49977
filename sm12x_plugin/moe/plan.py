"""Which kernels and tiles serve a batch: pure functions of the shape and the device."""

import functools
from typing import NamedTuple

from sm12x_plugin.common.device import Device
from sm12x_plugin.common.limits import MAX_ROUTES
from sm12x_plugin.moe.layer import Shape
from sm12x_plugin.moe.tiles import Tile, ladder, plain_mx_tiles

_MOST_DECODE_SLOTS = 16


class Plan(NamedTuple):
    decode: bool
    gate_up: Tile
    down: Tile
    block_scaled_mma: bool
    registers: int | None

    def __str__(self) -> str:
        path = "decode" if self.decode else f"prefill-{self.gate_up.m}"
        return f"{path}/scaled-mma" if self.block_scaled_mma else path

    def plain(self) -> "Plan":
        """What stands in for this plan where the block-scaled MMA fails."""
        plan = self._replace(block_scaled_mma=False)
        if self.block_scaled_mma and self.down.groups > 1 and not self.decode:
            gate_up, down = plain_mx_tiles()
            return plan._replace(gate_up=gate_up, down=down)
        return plan


def plan_for(shape: Shape, tokens: int, device: Device) -> Plan:
    return next(plan for most, plan in schedule(shape, device) if tokens <= most)


def reachable_plans(shape: Shape, device: Device) -> list[Plan]:
    return [plan for _, plan in schedule(shape, device)]


@functools.cache
def schedule(shape: Shape, device: Device) -> tuple[tuple[int, Plan], ...]:
    """Each plan, after the most tokens that it serves, in rising order."""

    def tokens_at(routes_per_expert: float) -> int:
        experts = shape.global_experts or shape.experts
        return int(min(MAX_ROUTES, routes_per_expert * experts / shape.top_k))

    # Decode's down kernel spends as long on a remote route as on a local one.
    all_local = (shape.global_experts or 0) <= shape.experts
    (load, tiles), *sorted_steps = ladder(shape, device)
    decode_tokens = max(1, tokens_at(load)) if all_local else 1
    steps = [(decode_tokens if shape.top_k <= _MOST_DECODE_SLOTS else 0, True, tiles)]
    steps += [(tokens_at(load), False, tiles) for load, tiles in sorted_steps]
    plans: list[tuple[int, Plan]] = []
    for most, decode, tiles in steps:
        if most > (plans[-1][0] if plans else 0):
            plan = Plan(decode, *tiles, device.block_scaled_mma, device.gemm_registers)
            plans.append((most, plan))
    return tuple(plans)
