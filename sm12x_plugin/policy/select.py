"""Which kernel runs a layer at each batch size, and why. Servers, doctor and tune all ask here."""

import enum
import itertools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability, Card, dotted, emulates_fp8, has_fp8, is_sm12x
from sm12x_plugin.core.layers import LayerSpec, LinearSpec, MoeSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.core.tuning import Timing, plugin_build
from sm12x_plugin.policy.findings import we_win

ANY_SIZE = sys.maxsize
# Unless it was measured, a native kernel that can share a layer gets the larger batches.
HANDOVER = 128
# Outside a CUDA graph, a call from Python can take this long, however short its kernels are.
_LAUNCH_MICROSECONDS = 100
# Speed is not worth more memory than this, which the KV cache would lose.
_MOST_PADDING = 1.05
# The formats in which our kernels have beaten native ones. The others have to be measured first.
_AHEAD_OF_NATIVE = ("block", "channel", "tensor", "static")


class Baseline(NamedTuple):
    """The kernel that the engine would run. The defaults are for one that we do not know."""

    # None where the engine chooses only once the plugin has declined.
    name: str | None
    # It multiplies this format on the tensor cores, and is not the engine's generic Triton kernel.
    native: bool = True
    # It widens the weights to 16 bits.
    weight_only: bool = False
    # It rounds float32 block scales to powers of two.
    requantizes: bool = True
    # It reads the weights as the plugin keeps them, so the two can share a layer by batch size.
    same_weights: bool = False
    # Under which its times are stored.
    engine: str = ""
    backend: str = ""
    release: str = ""
    # The size of the weights once it has padded them, over their own.
    padding: float = 1

    @property
    def wastes_memory(self) -> bool:
        return self.padding > _MOST_PADDING


class Use(enum.IntEnum):
    NEVER = 0
    IN_GRAPHS = 1
    ALWAYS = 2


class Choice(NamedTuple):
    # When the plugin's kernels run, after the most tokens for which that holds, in rising order.
    sizes: tuple[tuple[int, Use], ...]
    why: str

    @classmethod
    def of(cls, use: Use, why: str) -> "Choice":
        return cls(((ANY_SIZE, use),), why)

    @property
    def takes(self) -> bool:
        return any(use for _, use in self.sizes)

    @property
    def when(self) -> str:
        """To follow a verb. Empty if the plugin runs every batch, or none."""
        parts, fewest = [], 1
        for most, use in self.sizes:
            sizes = f"{fewest} or more" if most == ANY_SIZE else f"{fewest} to {most}"
            if use and (len(self.sizes) > 1 or use is Use.IN_GRAPHS):
                parts.append(f"{'in CUDA graphs of' if use is Use.IN_GRAPHS else 'at'} {sizes}")
            fewest = most + 1
        return f" {' and '.join(parts)} tokens" if parts else ""


def select(
    layer: LayerSpec,
    card: Card,
    options: Options,
    baseline: Baseline | None,
    timings: Sequence[Timing] = (),
) -> Choice:
    """`baseline` is None if no kernel of the engine's can take the layer."""
    if reason := why_off(layer.op, card.capability, options) or layer.why_unsupported():
        return Choice.of(Use.NEVER, reason)
    default = _unmeasured(layer, card, options, baseline)
    if baseline is None or not goes_by_speed(layer, card, options, baseline):
        return default
    timing = finding(layer, baseline, timings)
    # A kernel that turned out to read our weights gets its batches once the layer is ours.
    if timing is None or (timing.shared and not baseline.same_weights):
        return default
    return _measured(layer, timing, baseline)


def goes_by_speed(layer: LayerSpec, card: Card, options: Options, baseline: Baseline) -> bool:
    """Return whether a timing decides the layer. No speed is worth worse numbers."""
    requantizes = baseline.requantizes and layer.format.has_float_blocks
    is_off = why_off(layer.op, card.capability, options) or layer.why_unsupported()
    is_ours = layer.op in options.prefer or layer.format.has_batch_scale
    return not (is_off or is_ours or requantizes or baseline.wastes_memory)


def finding(layer: LayerSpec, baseline: Baseline, timings: Sequence[Timing]) -> Timing | None:
    """The newest for this release of the engine, or else for any."""

    def fits(timing: Timing) -> bool:
        if timing.baseline == baseline.name and timing.shared and baseline.same_weights:
            return timing.is_of(layer, baseline.engine, timing.backend)
        is_same = None in (timing.baseline, baseline.name) or timing.baseline == baseline.name
        return is_same and timing.is_of(layer, baseline.engine, baseline.backend)

    found = filter(fits, timings[::-1])
    return max(found, key=lambda timing: timing.release == baseline.release, default=None)


def is_due(
    layer: LayerSpec, card: Card, options: Options, baseline: Baseline, timings: Sequence[Timing]
) -> bool:
    """Whether a start is to race the two kernels."""
    if settings.RACE in options.disabled or not goes_by_speed(layer, card, options, baseline):
        return False
    timing = finding(layer, baseline, timings)
    return timing is None or (timing.release, timing.plugin) != (baseline.release, plugin_build())


def why_off(op: str, capability: Capability, options: Options) -> str | None:
    """Why the plugin runs none of an op's layers on this card."""
    card = f"this GPU has capability {dotted(capability)}"
    if op not in options.ops:
        return f"{settings.OPS} leaves out {op}"
    if not has_fp8(capability):
        return f"{card}, and FP8 needs 8.9"
    # The engines have no native block-FP8 GEMM for sm_89 but their Triton ones.
    if is_sm12x(capability) or options.force or (op == "linear" and capability == (8, 9)):
        return None
    cards = "8.9 or 12.x" if op == "linear" else "12.x"
    return f"{card}, not {cards} ({settings.FORCE}=1 overrides this)"


def _unmeasured(
    layer: LayerSpec, card: Card, options: Options, baseline: Baseline | None
) -> Choice:
    format = layer.format
    taken = Choice.of(Use.ALWAYS, f"the plugin takes {format.title} on this card")
    if baseline and baseline.wastes_memory and isinstance(layer, MoeSpec):
        weights = 3 * layer.experts * layer.hidden * layer.inner
        saved = weights * format.bytes_per_weight * (baseline.padding - 1) / 2**20
        padded = f"{baseline.name} would pad the weights by {baseline.padding - 1:.0%}"
        return Choice.of(Use.ALWAYS, f"{padded}, so the plugin saves {saved:.0f} MiB a layer")
    if baseline is None or layer.op in options.prefer or format.has_batch_scale:
        return taken
    if baseline.native and baseline.same_weights:
        use = Use.IN_GRAPHS if _is_slow_to_launch(layer, baseline) else Use.ALWAYS
        which = "eager batches and those" if use is Use.IN_GRAPHS else "batches"
        rest = f"{which} over {HANDOVER} tokens go to {baseline.name}"
        return Choice(((HANDOVER, use), (ANY_SIZE, Use.NEVER)), f"{taken.why}; {rest}")
    if format.name in _AHEAD_OF_NATIVE:
        return taken
    remedy = f"(until a race has timed both; {settings.PREFER}={layer.op} asks for the plugin's)"
    if baseline.native:
        return Choice.of(Use.NEVER, f"{baseline.name} has this format natively {remedy}")
    # A large batch would then be slower than on a weight-only kernel.
    if baseline.weight_only and format.microscaled and emulates_fp8(card.capability, card.triton):
        reason = f"Triton {card.triton} lacks this card's block-scaled MMA"
        return Choice.of(Use.NEVER, f"{reason} {remedy}")
    return taken


def _measured(layer: LayerSpec, timing: Timing, baseline: Baseline) -> Choice:
    why = f"on this card, {timing.kernel} was {timing.speedup:.2f}x as fast for {timing.layer}"
    if timing.release != baseline.release:
        why += f" (in {timing.engine} {timing.release}, so a new measurement is due)"
    if not (baseline.same_weights and timing.tokens):
        return Choice.of(Use.ALWAYS if we_win(timing.speedup) else Use.NEVER, why)
    # A measurement speaks for the batches that are nearer to it, by ratio, than to the next.
    ends = [*(math.isqrt(int(a * b)) for a, b in itertools.pairwise(timing.tokens)), ANY_SIZE]
    times = zip(ends, timing.plugin_microseconds, timing.engine_microseconds, strict=True)
    sizes: list[tuple[int, Use]] = []
    for most, ours, theirs in times:
        use = Use.ALWAYS if we_win(ours / theirs) else Use.NEVER
        if (
            use
            and _is_slow_to_launch(layer, baseline)
            and not we_win(_LAUNCH_MICROSECONDS / theirs)
        ):
            use = Use.IN_GRAPHS
        if sizes and sizes[-1][1] == use:
            sizes.pop()
        sizes.append((most, use))
    choice = Choice(tuple(sizes), why)
    return choice._replace(why=f"{why}; the plugin runs it{choice.when}") if choice.when else choice


def _is_slow_to_launch(layer: LayerSpec, baseline: Baseline) -> bool:
    """Times are taken in CUDA graphs. Any kernel for experts makes several calls from Python."""
    return baseline.native and isinstance(layer, LinearSpec)
