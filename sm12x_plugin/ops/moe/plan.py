"""Which kernels and tiles serve a batch: pure functions of the shape and the device."""

import functools
from typing import NamedTuple

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.moe.spec import MAX_ROUTES, MoeSpec
from sm12x_plugin.ops.moe.tiles import (
    BF16_ROWS,
    Tile,
    bf16_tiles,
    early_tiles,
    suits_scaled_mma,
    tile_table,
)
from sm12x_plugin.runtime.device import Device, allows
from sm12x_plugin.runtime.launch import next_power_of_2
from sm12x_plugin.runtime.schedules import Schedule, with_tuning

_MOST_DECODE_SLOTS = 16
# More keep the memory busy as it is.
_MOST_EARLY_TOKENS = 2
_MOST_SLAB_MIB = 112


class Plan(NamedTuple):
    decode: bool
    gate_up: Tile
    down: Tile
    block_scaled_mma: bool
    registers: int | None
    # The routes' outputs are made and summed in slabs of about this size, which can stay in L2.
    slab_mib: int = 0

    def __str__(self) -> str:
        decode = "decode-early" if self.down.early else "decode"
        path = decode if self.decode else f"prefill-{self.gate_up.m}"
        return f"{path}/scaled-mma" if self.block_scaled_mma else path

    def fallback(self) -> "Plan":
        plan = self._replace(block_scaled_mma=False)
        if self.block_scaled_mma and self.down.groups > 1 and not self.decode:
            gate_up, down = bf16_tiles(max(BF16_ROWS, self.gate_up.m))
            return plan._replace(gate_up=gate_up, down=down)
        return plan

    def multiplies(self, format: WeightFormat, tile: Tile) -> WeightFormat:
        """Return the format as one of the plan's two products takes it."""
        is_wide = format.may_keep_activations or (not self.decode and tile.m >= BF16_ROWS)
        return (
            format.in_bf16
            if format.microscaled and is_wide and not self.block_scaled_mma
            else format
        )

    def is_sound(self, spec: MoeSpec, device: Device, most_tokens: int) -> bool:
        tiles = self.gate_up, self.down
        if not (
            allows(device, self.block_scaled_mma, self.registers)
            and (not self.block_scaled_mma or suits_scaled_mma(spec.format, self.gate_up))
            and all(tile.is_sound(spec.format, self.block_scaled_mma) for tile in tiles)
            and (self.gate_up.sweep, self.gate_up.early) == (1, 0)
            and self.slab_mib in range(_MOST_SLAB_MIB + 1)
        ):
            return False
        if not self.decode:
            return min(tile.n for tile in tiles) >= 16 and not self.down.early
        return (
            next_power_of_2(spec.top_k) <= self.down.m
            and not self.slab_mib
            and all(tile.weights_first and tile.sweep == tile.band == 1 for tile in tiles)
            # These kernels' offsets into the activations are 32-bit.
            and most_tokens * max(spec.hidden, spec.top_k * spec.inner) < 2**31
        )

    def stage_bytes(self, spec: MoeSpec) -> int:
        lanes, slots = (self.gate_up.m, next_power_of_2(spec.top_k)) if self.decode else (1, 1)
        return max(
            (tile.stages - 1)
            * tile.k
            * (
                self.multiplies(spec.format, tile).activation_bytes(tile.m)
                + spec.format.bytes_for(stacked * tile.n)
            )
            # A loop of one step has no pipeline.
            * (columns > tile.k * dealt)
            for tile, stacked, dealt, columns in (
                (self.gate_up, lanes, lanes, spec.hidden),
                (self.down, slots, 1, spec.inner),
            )
        )


@functools.cache
def schedule(spec: MoeSpec, device: Device) -> Schedule[Plan]:
    def tokens_at(routes_per_expert: float) -> int:
        experts = spec.global_experts or spec.experts
        return int(min(MAX_ROUTES, routes_per_expert * experts / spec.top_k))

    # Decode's down kernel spends as long on a remote route as on a local one.
    all_local = (spec.global_experts or 0) <= spec.experts
    (load, tiles), *sorted_steps = tile_table(spec, device)
    decode_tokens = max(1, tokens_at(load)) if all_local else 1
    steps = []
    if spec.top_k <= _MOST_DECODE_SLOTS:
        if early := early_tiles(spec, device, *tiles):
            steps.append((min(_MOST_EARLY_TOKENS, decode_tokens), True, early))
        steps.append((decode_tokens, True, tiles))
    steps += [(tokens_at(load), False, tiles) for load, tiles in sorted_steps]
    plans: list[tuple[int, Plan]] = []
    for most, decode, tiles in steps:
        if most > (plans[-1][0] if plans else 0):
            scaled = device.block_scaled_mma and suits_scaled_mma(spec.format, tiles[0])
            plans.append((most, Plan(decode, *tiles, scaled, device.gemm_registers)))
    return with_tuning(
        tuple(plans), spec, device, lambda plan, most: plan.is_sound(spec, device, most)
    )
