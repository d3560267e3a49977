"""Which kernels and tiles serve a MoE block's batch."""

import functools
from typing import NamedTuple

from sm12x_plugin.ops.moe import plan as moe
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec
from sm12x_plugin.runtime.device import Device
from sm12x_plugin.runtime.schedules import Schedule, powers_of_2, rising, with_tuning

# Four warps take this many rows of weights at once, counting each lane's copy.
STACKED_ROWS = 64
# Up to this many tokens, each has programs of its own for the router and the shared expert.
_FEWEST_TOKENS = 2


class DenseTile(NamedTuple):
    """The tile of the router's product or of one of the shared expert's."""

    m: int  # Tokens.
    lanes: int  # The parts into which a program splits K.
    k: int  # A lane's columns in a pipeline stage.
    stages: int

    @property
    def n(self) -> int:
        return STACKED_ROWS // self.lanes

    def is_sound(self) -> bool:
        return (
            self.m in powers_of_2(1, 16)
            and self.lanes in powers_of_2(1, 16)
            and 8 <= self.m * self.lanes <= 64
            and self.k in powers_of_2(64, 512)
            and self.stages in range(2, 9)
        )


class Plan(NamedTuple):
    experts: moe.Plan
    router: DenseTile
    shared_gate_up: DenseTile
    shared_down: DenseTile

    def __str__(self) -> str:
        return f"{self.shared_gate_up.m}x{self.shared_gate_up.lanes}/{self.experts}"

    @property
    def block_scaled_mma(self) -> bool:
        return self.experts.block_scaled_mma

    def fallback(self) -> "Plan":
        return self._replace(experts=self.experts.fallback())

    def is_sound(self, spec: MoeBlockSpec, device: Device, most_tokens: int) -> bool:
        return (
            # The sort would read the ids before they were written.
            not self.experts.is_sorted
            and self.experts.is_sound(spec.experts, device, most_tokens)
            and all(tile.is_sound() for tile in self[1:])
            # A step takes whole words of microscales.
            and min(self.shared_gate_up.k, self.shared_down.k) >= 128
        )

    def stage_bytes(self, spec: MoeBlockSpec) -> int:
        return self.experts.stage_bytes(spec.experts)


@functools.cache
def schedule(spec: MoeBlockSpec, device: Device) -> Schedule[Plan]:
    """Return the plan for each range of batch sizes, with any that were tuned."""
    plans = planned(spec, device, moe.prefers_unrounded(spec.experts, device))
    return with_tuning(plans, spec, device, lambda plan, most: plan.is_sound(spec, device, most))


def planned(spec: MoeBlockSpec, device: Device, unrounded: bool) -> Schedule[Plan]:
    """Return the planner's own plans. With `unrounded`, MX experts keep 16-bit activations."""
    plans = []
    small = moe.small_batch_plans(spec.experts, device, unrounded)
    for most, experts in rising([(min(small[0][0], _FEWEST_TOKENS), small[0][1]), *small]):
        router, gate_up = DenseTile(8, 8, 64, 4), DenseTile(8, 4, 128, 4)
        if most <= _FEWEST_TOKENS:
            router, gate_up = DenseTile(1, 16, 64, 4), DenseTile(1, 8, 128, 4)
        plans.append((most, Plan(experts, router, gate_up, DenseTile(8, 2, 128, 4))))
    return tuple(plans)
