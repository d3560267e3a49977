"""Which kernels and tiles serve a batch: pure functions of the shape and the device."""

import functools
from typing import NamedTuple

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.moe.spec import MAX_ROUTES, MOST_GROUPED_TOKENS, MoeSpec
from sm12x_plugin.ops.moe.tiles import (
    BF16_ROWS,
    Tile,
    bf16_tiles,
    early_tiles,
    small_batch_tiles,
    suits_scaled_mma,
    tile_table,
)
from sm12x_plugin.runtime.device import Device, allows
from sm12x_plugin.runtime.launch import next_power_of_2
from sm12x_plugin.runtime.schedules import Schedule, rising, with_tuning

_MOST_DECODE_SLOTS = 16
# More keep the memory busy as it is.
_MOST_EARLY_TOKENS = 2
# More share enough experts to gain by multiplying each once.
_MOST_DECODE_TOKENS = 3
# A grouped tile gives an expert this narrow too few programs. That holds decode's lead longer,
# unless the weights are MX ones, which a second route finds in L2 but has to widen again.
_NARROW_INNER, _MOST_NARROW_DECODE_TOKENS = 512, 8
_MOST_SLAB_MIB = 112


class Plan(NamedTuple):
    decode: bool
    gate_up: Tile
    down: Tile
    block_scaled_mma: bool
    registers: int | None
    # The routes' outputs are made and summed in slabs of about this size, which can stay in L2.
    slab_mib: int = 0
    # Each program finds its tile's routes among the ids, so nothing sorts them.
    grouped: bool = False
    # Activations keep their 16 bits, in a format that otherwise rounds them to FP8.
    unrounded: bool = False

    def __str__(self) -> str:
        decode = "decode-early" if self.down.early else "decode"
        tiled = f"{'grouped' if self.grouped else 'prefill'}-{self.gate_up.m}"
        mma = "/scaled-mma" if self.block_scaled_mma else "/16-bit" * self.unrounded
        return (decode if self.decode else tiled) + mma

    @property
    def is_sorted(self) -> bool:
        return not (self.decode or self.grouped)

    def fallback(self) -> "Plan":
        plan = self._replace(block_scaled_mma=False)
        if self.block_scaled_mma and self.down.groups > 1 and not self.decode:
            gate_up, down = bf16_tiles(max(BF16_ROWS, self.gate_up.m))
            return plan._replace(gate_up=gate_up, down=down)
        return plan

    def multiplies(self, format: WeightFormat, tile: Tile) -> WeightFormat:
        """Return the format as one of the plan's two products takes it."""
        if self.unrounded:
            return format.unrounded
        is_wide = format.may_keep_activations or (not self.decode and tile.m >= BF16_ROWS)
        return (
            format.in_bf16
            if format.microscaled and is_wide and not self.block_scaled_mma
            else format
        )

    def is_sound(self, spec: MoeSpec, device: Device, most_tokens: int) -> bool:
        tiles, format = (self.gate_up, self.down), spec.format
        if self.unrounded:
            if self.block_scaled_mma or not format.is_mx:
                return False
            format = format.unrounded
        if not (
            allows(device, self.block_scaled_mma, self.registers)
            and (not self.block_scaled_mma or suits_scaled_mma(spec.format, self.gate_up))
            and all(tile.is_sound(format, self.block_scaled_mma) for tile in tiles)
            and (self.gate_up.sweep, self.gate_up.early) == (1, 0)
            and self.slab_mib in range(_MOST_SLAB_MIB + 1)
        ):
            return False
        if not self.decode:
            is_small = most_tokens <= MOST_GROUPED_TOKENS or not self.grouped
            return min(tile.n for tile in tiles) >= 16 and not self.down.early and is_small
        return (
            next_power_of_2(spec.top_k) <= self.down.m
            and not (self.slab_mib or self.grouped)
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
    """Return the plan for each range of batch sizes, with any that were tuned."""
    plans = planned(spec, device, prefers_unrounded(spec, device))
    return with_tuning(plans, spec, device, lambda plan, most: plan.is_sound(spec, device, most))


def planned(spec: MoeSpec, device: Device, unrounded: bool) -> Schedule[Plan]:
    """Return the planner's own plans. With `unrounded`, small batches keep 16-bit activations."""
    # Once the experts have several routes each, the sorted plans' taller tiles are faster. NVFP4's
    # sorted tiles are no taller, and gain sooner by their longer sweeps.
    limit = _MOST_NARROW_DECODE_TOKENS if spec.format.is_nvfp4 else MOST_GROUPED_TOKENS
    limit = min(limit, max(1, _tokens_at(spec, 4)))
    steps = [(min(most, limit), plan) for most, plan in small_batch_plans(spec, device, unrounded)]
    for load, tiles in tile_table(spec, device):
        steps.append((_tokens_at(spec, load), _plan(spec, device, False, tiles)))
    return rising(steps)


def small_batch_plans(spec: MoeSpec, device: Device, unrounded: bool) -> Schedule[Plan]:
    """Return the plans that need no sort."""
    unrounded &= spec.format.is_mx and not spec.format.weight_only
    decode, grouped = small_batch_tiles(spec, device, unrounded)
    steps = []
    if spec.top_k <= _MOST_DECODE_SLOTS:
        is_narrow = spec.inner <= _NARROW_INNER and not spec.format.is_mx
        most = _MOST_NARROW_DECODE_TOKENS if is_narrow else _MOST_DECODE_TOKENS
        # Decode's down kernel spends as long on a remote route as on a local one.
        most = 1 if spec.global_experts else min(most, max(1, _tokens_at(spec, 0.5)))
        if early := early_tiles(spec, device, *decode):
            steps.append(
                (min(most, _MOST_EARLY_TOKENS), _plan(spec, device, True, early, unrounded))
            )
        steps.append((most, _plan(spec, device, True, decode, unrounded)))
    last = _plan(spec, device, False, grouped, unrounded)._replace(grouped=True)
    return rising([*steps, (MOST_GROUPED_TOKENS, last)])


def _tokens_at(spec: MoeSpec, routes_per_expert: float) -> int:
    experts = spec.global_experts or spec.experts
    return int(min(MAX_ROUTES, routes_per_expert * experts / spec.top_k))


def prefers_unrounded(spec: MoeSpec, device: Device) -> bool:
    """Return whether small batches keep 16-bit activations unless a timing says otherwise.

    The plain MMA takes MX weights faster beside FP8 activations, for which it widens them less.
    """
    return spec.format.is_mx and device.block_scaled_mma


def _plan(
    spec: MoeSpec, device: Device, decode: bool, tiles: tuple[Tile, Tile], unrounded: bool = False
) -> Plan:
    scaled = device.block_scaled_mma and suits_scaled_mma(spec.format, tiles[0]) and not unrounded
    return Plan(decode, *tiles, scaled, device.gemm_registers, unrounded=unrounded)
