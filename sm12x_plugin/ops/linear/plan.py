"""Which tile and which split of K serve a batch: pure functions of the shape and the device.

Every tile fits the 101,376 bytes of shared memory of sm_89 and sm_12x, and compiles for them
without spills. A small batch is a matter of streaming the weights, so K is split until every SM
has a share of them.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.linear.spec import MAX_LINEAR_ROWS, LinearSpec
from sm12x_plugin.runtime.device import Device, allows
from sm12x_plugin.runtime.launch import ceil_div, next_power_of_2
from sm12x_plugin.runtime.schedules import Schedule, powers_of_2, with_tuning

_MOST_PARTS = 16
# Summing the parts takes another launch, which costs as much as this many pipeline steps.
_STEPS_OF_A_SUM = 8
_FEWEST_STEPS_A_PART = 4
_MOST_PARTIAL_BYTES = 64 * 2**20
# These leave a product waiting for its weights, so four-bit activations would gain nothing.
_MOST_16_BIT_TOKENS = 64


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
        """Return the columns of K in a part, which is a whole number of pipeline stages."""
        step = self.k * self.lanes
        return ceil_div(columns, self.parts * step) * step

    def __str__(self) -> str:
        split = self.lanes * self.parts
        name = f"{self.m}x{self.n}/split-{split}" if split > 1 else f"{self.m}x{self.n}"
        return f"{name}/scaled-mma" if self.block_scaled_mma else name

    def fallback(self) -> "Plan":
        plan = self._replace(block_scaled_mma=False)
        if not self.block_scaled_mma or self.m * self.k < 128 * 128:
            return plan
        # Activations in 16 bits leave no room for such a stage. A scale may span 128 columns.
        return plan._replace(m=min(64, self.m), k=min(128, self.k))

    def multiplies(self, format: WeightFormat) -> WeightFormat:
        return format.in_bf16 if format.microscaled and not self.block_scaled_mma else format

    def is_sound(self, spec: LinearSpec, device: Device, most_tokens: int) -> bool:
        return (
            allows(device, self.block_scaled_mma, self.registers)
            and (spec.format.may_use_scaled_mma or not self.block_scaled_mma)
            and self.lanes in powers_of_2(1, 32)
            and self.m in powers_of_2(8 // self.lanes, 256 // self.lanes)
            and self.n in powers_of_2(16 // self.lanes, 256 // self.lanes)
            and self.k in powers_of_2(_fewest_columns(spec), 512)
            and self.warps in powers_of_2(2, 16)
            and self.stages in range(2, 9)
            and self.parts in range(1, 2 * _MOST_PARTS + 1)
            and self.band in range(1, 65)
            and (self.parts == 1 or 4 * self.parts * most_tokens * spec.n <= _MOST_PARTIAL_BYTES)
        )

    def stage_bytes(self, spec: LinearSpec) -> int:
        has_pipeline = self.span(spec.k) > self.k * self.lanes
        format = self.multiplies(spec.format)
        column = format.activation_bytes(self.m) + format.bytes_for(self.n)
        return has_pipeline * (self.stages - 1) * self.k * self.lanes * column


def product_columns(spec: LinearSpec, plan: Plan) -> int:
    """Return the columns of one product. Narrow weights fill a line only with a whole stage's."""
    return plan.k if spec.format.bits < 8 else _fewest_columns(spec)


def _fewest_columns(spec: LinearSpec) -> int:
    """Return the columns that one scale covers, or one word of microscales."""
    return spec.block[1] * (4 if spec.format.microscaled else 1)


@functools.cache
def schedule(spec: LinearSpec, device: Device) -> Schedule[Plan]:
    plans: dict[Plan, int] = {}
    for most, plan in (_nvfp4_steps if spec.format.is_nvfp4 else _on_one_mma)(spec, device):
        if most <= max(plans.values(), default=0):
            continue
        # These spill under any limit, and not without one.
        unlimited = device.capability == (8, 9) and not spec.format.is_nvfp4
        unlimited |= (plan.n, plan.k) == (64, 256)
        registers = None if unlimited else device.gemm_registers or plan.registers
        plans[plan._replace(registers=registers)] = most
    return with_tuning(
        tuple((most, plan) for plan, most in plans.items()),
        spec,
        device,
        lambda plan, most: plan.is_sound(spec, device, most),
    )


def _on_one_mma(spec: LinearSpec, device: Device) -> Iterator[tuple[int, Plan]]:
    for most, plan in _steps(spec, device):
        yield most, plan._replace(block_scaled_mma=device.block_scaled_mma)


def _nvfp4_steps(spec: LinearSpec, device: Device) -> Iterator[tuple[int, Plan]]:
    has_fp4_mma = device.block_scaled_mma and spec.format.may_use_scaled_mma
    for most, plan in _steps(spec, replace(device, block_scaled_mma=False)):
        yield min(most, _MOST_16_BIT_TOKENS) if has_fp4_mma else most, plan
    if has_fp4_mma:
        for most, plan in _on_one_mma(spec, device):
            yield most, plan._replace(n=max(64, plan.n), k=256, stages=3)


def _steps(spec: LinearSpec, device: Device) -> Iterator[tuple[int, Plan]]:
    """Yield plans by batch size. The fewer programs an SM gets, the more each must read at once."""

    def tokens_at(squares_per_sm: int) -> int:
        return squares_per_sm * device.sm_count // _strips(spec, 64) * 64

    single = _single_token(spec, device)
    yield single.m, single
    for most in (8, 16):
        yield most, _narrow(spec, most, device)
    for most in (64, 128, 256, 512, tokens_at(1)):
        if 0 < most <= tokens_at(1):
            yield most, _alone_on_an_sm(spec, most, device)
    yield max(64, tokens_at(2)), _square(spec)
    wide = _wide(spec, device)
    deep = wide._replace(stages=4, band=1)
    if _has_room(spec) and 2 * deep.stage_bytes(spec) <= device.shared_bytes:
        yield tokens_at(4), deep
    yield MAX_LINEAR_ROWS, wide


def _single_token(spec: LinearSpec, device: Device) -> Plan:
    """Plan one token. Lanes fill the MMA's empty columns, and a short K leaves room for more."""
    lanes = min(16, _most_lanes(spec))
    while lanes > 4 and _strips(spec, 64 // lanes) > 6 * device.sm_count:
        lanes //= 2
    if _is_unpacked_to_bf16(spec, device):
        lanes = min(8, _most_lanes(spec))
    elif _is_in_bf16(spec, device):
        lanes = max(1, lanes // 2)
    return Plan(max(1, 8 // lanes), 64 // lanes, 128, 4, 3, lanes)


def _narrow(spec: LinearSpec, tokens: int, device: Device) -> Plan:
    """Plan a few tokens, with as many lanes as make two programs an SM."""
    for lanes in sorted(powers_of_2(1, min(8, _most_lanes(spec))), reverse=True):
        plan = Plan(min(16, 32 // lanes), 64 // lanes, 128, 4, 5, lanes)
        if _programs(plan, spec, tokens) <= 2 * device.sm_count:
            break
    if _is_unpacked_to_bf16(spec, device) and lanes < 4:
        # Lanes would reread more activations than there are weights.
        if spec.format.is_nvfp4:
            return _in_parts(Plan(16, 128, 128, 4, 3), spec, tokens, device, programs_an_sm=3)
        return _in_parts(Plan(16, 64, 256, 4, 3), spec, tokens, device, programs_an_sm=4)
    if _is_in_bf16(spec, device) and lanes < 4:
        plan = plan._replace(stages=3)
    return _in_parts(plan, spec, tokens, device)


def _alone_on_an_sm(spec: LinearSpec, tokens: int, device: Device) -> Plan:
    plan = Plan(64, 64, 256, 4, 4) if _has_room(spec) else _square(spec)
    if _is_unpacked_to_bf16(spec, device) and tokens <= 64:
        return _in_parts(plan._replace(stages=3), spec, tokens, device, programs_an_sm=3)
    plan = _in_parts(plan, spec, tokens, device)
    if 2 * _programs(plan, spec, tokens) <= device.sm_count:
        return plan._replace(n=32, stages=4 if spec.format.microscaled else 5)
    return plan


def _in_parts(
    plan: Plan, spec: LinearSpec, tokens: int, device: Device, programs_an_sm: int = 1
) -> Plan:
    steps = ceil_div(spec.k, plan.k * plan.lanes)
    fitting = min(programs_an_sm, max(1, device.shared_bytes // (plan.stage_bytes(spec) or 1)))
    room = fitting * device.sm_count // _programs(plan, spec, tokens)
    parts = max(1, min(_MOST_PARTS, room, steps // _FEWEST_STEPS_A_PART))
    return plan._replace(parts=parts) if steps - steps // parts >= _STEPS_OF_A_SUM else plan


def _square(spec: LinearSpec) -> Plan:
    return Plan(64, 64, 128, _warps(spec), 4 if spec.format.microscaled else 5)


def _wide(spec: LinearSpec, device: Device) -> Plan:
    """Plan large batches. The register limits fit two or three programs on an SM."""
    if _is_in_bf16(spec, device):
        return Plan(64, 128, 128, 8, 3, band=16)
    if spec.format.microscaled:
        return Plan(128, 128, 128, 8, 3, band=8)
    if not _has_room(spec):
        return Plan(64, 64, 128, _warps(spec), 3, band=16)
    if 0 < spec.n % 128 <= 64:
        return Plan(128, 64, 128, 8, 4, registers=128)
    return Plan(64, 128, 128, 4, 3, band=16, registers=168)


def _has_room(spec: LinearSpec) -> bool:
    """Return whether a larger tile has registers. Fine scales and narrow loads take them."""
    return spec.block == (128, 128) and spec.k % 16 == 0


def _is_in_bf16(spec: LinearSpec, device: Device) -> bool:
    """Return whether activations are widened, and so take twice the shared memory."""
    return spec.format.microscaled and not device.block_scaled_mma


def _is_unpacked_to_bf16(spec: LinearSpec, device: Device) -> bool:
    """Return whether weights are widened, which outlasts their read on an SM with one program."""
    return spec.format.bits < 8 and _is_in_bf16(spec, device)


def _most_lanes(spec: LinearSpec) -> int:
    return next_power_of_2(ceil_div(spec.k, 128))


def _programs(plan: Plan, spec: LinearSpec, tokens: int) -> int:
    return ceil_div(tokens, plan.m) * _strips(spec, plan.n) * plan.parts


def _warps(spec: LinearSpec) -> int:
    """Return a tile's warps. Misaligned rows load in narrow pieces, each with its own address."""
    return 8 if spec.k % 16 else 4


def _strips(spec: LinearSpec, rows: int) -> int:
    return spec.groups * ceil_div(spec.n, rows)
