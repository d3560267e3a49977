"""Which kernel runs a layer at each batch size, and why. Servers, doctor and tune all ask here."""

import enum
import itertools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability, Card, dotted, emulates_fp8, has_fp8, is_sm12x
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.core.tuning import LEAST_GAIN, Timing

ANY_SIZE = sys.maxsize
# Unless it was measured, a native kernel that can share a layer gets the larger batches.
HANDOVER = 128
# Outside a CUDA graph, launching from Python costs about this much more than a native call.
_LAUNCH_MICROSECONDS = 100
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
    # Under which `sm12x tune` stores its times.
    engine: str = ""
    backend: str = ""
    release: str = ""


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
    # No speed is worth requantizing.
    is_lossy = baseline and baseline.requantizes and layer.format.has_float_blocks
    if baseline is None or is_lossy or options.named:
        return default
    found = [
        timing
        for timing in timings
        if timing.is_of(layer, baseline.engine, baseline.backend)
        and (None in (timing.baseline, baseline.name) or timing.baseline == baseline.name)
    ]
    if not found:
        return default
    return _measured(
        max(found[::-1], key=lambda t: t.release == baseline.release), baseline, default
    )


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


def winner(speedup: float) -> Use | None:
    """From the speed of the engine's kernel over ours. None within noise."""
    return Use.NEVER if speedup > LEAST_GAIN else Use.ALWAYS if speedup * LEAST_GAIN < 1 else None


def _unmeasured(
    layer: LayerSpec, card: Card, options: Options, baseline: Baseline | None
) -> Choice:
    format = layer.format
    taken = Choice.of(Use.ALWAYS, f"the plugin takes {format.title} on this card")
    if baseline is None or layer.op in options.prefer:
        return taken
    if baseline.native and baseline.same_weights:
        rest = f"eager batches and those over {HANDOVER} tokens go to {baseline.name}"
        return Choice(((HANDOVER, Use.IN_GRAPHS), (ANY_SIZE, Use.NEVER)), f"{taken.why}; {rest}")
    if options.named or format.name in _AHEAD_OF_NATIVE:
        return taken
    remedy = f"(sm12x tune measures both; {settings.PREFER}={layer.op} asks for the plugin's)"
    if baseline.native:
        return Choice.of(Use.NEVER, f"{baseline.name} has this format natively {remedy}")
    # A large batch would then be slower than on a weight-only kernel.
    if baseline.weight_only and format.microscaled and emulates_fp8(card.capability, card.triton):
        reason = f"Triton {card.triton} lacks this card's block-scaled MMA"
        return Choice.of(Use.NEVER, f"{reason} {remedy}")
    return taken


def _measured(timing: Timing, baseline: Baseline, default: Choice) -> Choice:
    why = f"sm12x tune measured {timing.kernel} {timing.speedup:.2f}x as fast for {timing.layer}"
    if timing.release != baseline.release:
        why += f" (in {timing.engine} {timing.release}, so a new measurement is due)"
    if not (baseline.same_weights and timing.tokens):
        use = winner(timing.speedup)
        return default if use is None else Choice.of(use, why)
    # A measurement speaks for the batches that are nearer to it, by ratio, than to the next.
    ends = [*(math.isqrt(int(a * b)) for a, b in itertools.pairwise(timing.tokens)), ANY_SIZE]
    times = zip(ends, timing.plugin_microseconds, timing.engine_microseconds, strict=True)
    uses = {end: _use(ours, theirs, baseline) for end, ours, theirs in times}
    sizes: list[tuple[int, Use]] = []
    for most in sorted({*uses, *dict(default.sizes)}):
        use = next(use for end, use in uses.items() if end >= most)
        if use is None:
            use = next(use for end, use in default.sizes if end >= most)
        if sizes and sizes[-1][1] == use:
            sizes.pop()
        sizes.append((most, use))
    choice = Choice(tuple(sizes), why)
    return choice._replace(why=f"{why}; the plugin runs it{choice.when}") if choice.when else choice


def _use(ours: float, theirs: float, baseline: Baseline) -> Use | None:
    """Times are taken in CUDA graphs."""
    use = winner(ours / theirs)
    is_close = baseline.native and theirs - ours < _LAUNCH_MICROSECONDS
    return Use.IN_GRAPHS if use and is_close else use
