"""Decides which kernel runs a layer at each batch size. Servers, doctor and tune all ask here."""

import enum
import itertools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability, Card, dotted, emulates_fp8, has_fp8, is_sm12x
from sm12x_plugin.core.formats import Layout, WeightFormat
from sm12x_plugin.core.spec import Spec, format_of
from sm12x_plugin.core.tuning import FailedRace, Timing
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy.options import Options
from sm12x_plugin.policy.timings import we_win, winners

ANY_SIZE = sys.maxsize
# Unless it was measured, a native kernel that can share a layer gets the larger batches.
HANDOVER = 128
# Outside a CUDA graph, a call from Python can take this long, however short its kernels are.
_LAUNCH_MICROSECONDS = 100
# Speed is not worth more memory than this, which the KV cache would lose.
_MOST_PADDING = 1.05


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
    # How it keeps the weights, if our kernels can read that. The two then share a layer by size.
    layout: Layout | None = None
    # Its timings are stored under these three.
    engine: str = ""
    backend: str = ""
    release: str = ""
    # The size of the weights once it has padded them, over their own.
    padding: float = 1

    @property
    def wastes_memory(self) -> bool:
        return self.padding > _MOST_PADDING


class Use(enum.IntEnum):
    """When our kernels run a batch size."""

    NEVER = 0
    IN_GRAPHS = 1
    ALWAYS = 2


class Decision(NamedTuple):
    """Who runs each batch size of a layer, and why."""

    # Each use comes after the most tokens for which it holds, in rising order.
    sizes: tuple[tuple[int, Use], ...]
    why: str
    # The stored timing that speaks of the layer, if there is one.
    timing: Timing | None = None
    # A race with this engine and this plugin is still to be run, and may change the decision.
    needs_timing: bool = False

    @classmethod
    def of(cls, use: Use, why: str) -> "Decision":
        """Return a decision that holds for every batch size."""
        return cls(((ANY_SIZE, use),), why)

    @property
    def takes(self) -> bool:
        """Whether our kernels run any batch size."""
        return any(use for _, use in self.sizes)

    @property
    def when(self) -> str:
        """The sizes that our kernels run, in words to follow a verb. Empty for all or none."""
        parts, fewest = [], 1
        for most, use in self.sizes:
            rest = " or more" if most == ANY_SIZE else f" to {most}" * (most > fewest)
            sizes = f"{fewest}{rest}"
            if use and (len(self.sizes) > 1 or use is Use.IN_GRAPHS):
                parts.append(f"{'in CUDA graphs of' if use is Use.IN_GRAPHS else 'at'} {sizes}")
            fewest = most + 1
        return f" {' and '.join(parts)} tokens" if parts else ""


def decide(
    spec: Spec,
    card: Card,
    options: Options,
    baseline: Baseline | None,
    timings: Sequence[Timing] = (),
    failed_races: Sequence[FailedRace] = (),
) -> Decision:
    """Decide a layer. `baseline` is None if no kernel of the engine's can take it."""
    if reason := why_off(spec.op, card.capability, options) or spec.why_unsupported():
        return Decision.of(Use.NEVER, reason)
    decision = _default(spec, card, options, baseline)
    if baseline is None or not _goes_by_speed(spec, options, baseline):
        return decision
    timing = _stored_timing(spec, baseline, timings)
    # A kernel that turned out to read our weights gets its batches once the layer is ours.
    if timing and (baseline.layout or not timing.shared):
        decision = _measured(spec, timing, baseline)
    if timing and timing.is_current(baseline.release):
        return decision._replace(timing=timing)
    for race in failed_races:
        if race.is_of(spec, baseline.engine, baseline.backend) and race.is_current(
            baseline.release
        ):
            why = f"{decision.why}; its race failed ({race.reason}), and sm12x tune tries it again"
            return Decision(decision.sizes, why, timing)
    return decision._replace(timing=timing, needs_timing=settings.RACE not in options.disabled)


def why_off(op: str, capability: Capability, options: Options) -> str | None:
    """Return why the plugin runs none of an op's layers on this card, or None."""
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


def has_fallback(format: WeightFormat | None, baseline: Baseline | None) -> bool:
    """Return whether the engine can still run a layer whose weights lie as ours read them."""
    return format is None or format.has_fallback or bool(baseline and baseline.layout)


def _goes_by_speed(spec: Spec, options: Options, baseline: Baseline) -> bool:
    """Return whether a timing decides the layer. No speed is worth worse numbers."""
    format = format_of(spec)
    is_worse = (baseline.requantizes and format.has_float_blocks) or format.has_batch_scale
    return not (spec.op in options.prefer or is_worse or baseline.wastes_memory)


def _stored_timing(spec: Spec, baseline: Baseline, timings: Sequence[Timing]) -> Timing | None:
    """Return the newest timing for these releases, or else for the engine's, or else for any."""

    def fits(timing: Timing) -> bool:
        if timing.baseline == baseline.name and timing.shared and baseline.layout:
            return timing.is_of(spec, baseline.engine, timing.backend)
        is_same = None in (timing.baseline, baseline.name) or timing.baseline == baseline.name
        return is_same and timing.is_of(spec, baseline.engine, baseline.backend)

    def closeness(timing: Timing) -> tuple[bool, bool]:
        return timing.is_current(baseline.release), timing.release == baseline.release

    return max(filter(fits, timings[::-1]), key=closeness, default=None)


def _default(spec: Spec, card: Card, options: Options, baseline: Baseline | None) -> Decision:
    """Decide a layer without a timing."""
    format = format_of(spec)
    what = spec.format.title if spec.format else spec.op
    taken = Decision.of(Use.ALWAYS, f"the plugin takes {what} on this card")
    if baseline and baseline.wastes_memory and isinstance(spec, MoeSpec):
        weights = 3 * spec.experts * spec.hidden * spec.inner
        saved = weights * format.bytes_per_weight * (baseline.padding - 1) / 2**20
        padded = f"{baseline.name} would pad the weights by {baseline.padding - 1:.0%}"
        return Decision.of(Use.ALWAYS, f"{padded}, so the plugin saves {saved:.0f} MiB a layer")
    if spec.max_tokens < HANDOVER:
        sizes = (spec.max_tokens, Use.ALWAYS), (ANY_SIZE, Use.NEVER)
        return Decision(sizes, f"the plugin takes batches of up to {spec.max_tokens} tokens")
    if baseline is None or spec.op in options.prefer or format.has_batch_scale:
        return taken
    if baseline.native and baseline.layout:
        use = Use.IN_GRAPHS if _is_slow_to_launch(spec, baseline) else Use.ALWAYS
        which = "eager batches and those" if use is Use.IN_GRAPHS else "batches"
        rest = f"{which} over {HANDOVER} tokens go to {baseline.name}"
        return Decision(((HANDOVER, use), (ANY_SIZE, Use.NEVER)), f"{taken.why}; {rest}")
    # Only in these formats have our kernels beaten native ones. The others are measured first.
    if format.family == "fp8":
        return taken
    remedy = f"(until a race has timed both; {settings.PREFER}={spec.op} asks for the plugin's)"
    if baseline.native:
        return Decision.of(Use.NEVER, f"{baseline.name} has this format natively {remedy}")
    # A large batch would then be slower than on a weight-only kernel.
    if baseline.weight_only and format.microscaled and emulates_fp8(card.capability, card.triton):
        reason = f"Triton {card.triton} lacks this card's block-scaled MMA"
        return Decision.of(Use.NEVER, f"{reason} {remedy}")
    return taken


def _measured(spec: Spec, timing: Timing, baseline: Baseline) -> Decision:
    """Decide a layer by its timing."""
    speed = f"{timing.engine_speedup:.2f}x as fast"
    why = f"on this card, {timing.kernel} was {speed} for {timing.layer}"
    if timing.release != baseline.release:
        why += f" (in {timing.engine} {timing.release}, so a new measurement is due)"
    if not (baseline.layout and timing.tokens):
        return Decision.of(Use.ALWAYS if we_win(timing.engine_speedup) else Use.NEVER, why)
    # A measurement speaks for the batches that are nearer to it, by ratio, than to the next.
    last = spec.max_tokens if spec.max_tokens < HANDOVER else ANY_SIZE
    ends = [*(math.isqrt(a * b) for a, b in itertools.pairwise(timing.tokens)), last]
    launch = _LAUNCH_MICROSECONDS if _is_slow_to_launch(spec, baseline) else 0
    sizes: list[tuple[int, Use]] = []
    for most, is_ours, time in zip(ends, winners(timing), timing.engine_microseconds, strict=True):
        use = (Use.ALWAYS if we_win(launch / time) else Use.IN_GRAPHS) if is_ours else Use.NEVER
        if sizes and sizes[-1][1] == use:
            sizes.pop()
        sizes.append((most, use))
    if last < ANY_SIZE:
        sizes.append((ANY_SIZE, Use.NEVER))
    when = Decision(tuple(sizes), why).when
    return Decision(tuple(sizes), f"{why}; the plugin runs it{when}" if when else why)


def _is_slow_to_launch(spec: Spec, baseline: Baseline) -> bool:
    """Return whether our call costs the host more than the baseline's, which is one launch."""
    return baseline.native and spec.op == "linear"
