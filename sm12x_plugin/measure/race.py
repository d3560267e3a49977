"""Times the plugin's kernels beside an engine's, in turns, on the same cold weights."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sm12x_plugin.core.tuning import LEAST_GAIN
from sm12x_plugin.measure import card
from sm12x_plugin.measure.layer_bench import Kernel, LayerBench
from sm12x_plugin.measure.worker import one_line
from sm12x_plugin.runtime.op import tensors_in

# Between the quartiles of the two times' ratio. The second holds where both give one verdict.
_MOST_SPREAD, _MOST_CLEAR_SPREAD = 0.05, 0.15
# A median over the least time. A card that clocks down under load stays within it.
_MOST_DELAY = 1.25
_TRIES = 5
_LEAST_CALLED = 0.8


class NoVerdictError(Exception):
    """Says why, and is never stored."""


class EngineKernelError(NoVerdictError):
    """The engine's kernel cannot be used beside ours, however idle the card is."""


class DisagreementError(EngineKernelError):
    """Both kernels ran, and gave different results."""


def race(
    bench: LayerBench, plan_for: Callable[[int], Any], theirs: Kernel, sizes: Sequence[int]
) -> tuple[list[int], list[float], list[float]]:
    """The sizes, and our microseconds and theirs. A few whose times vary too much are left out."""
    clock, times = card.Clock(bench.device), {}
    try:
        expect_idle(clock)
        # The largest first, as the others then find their memory in the allocator's cache.
        for tokens in sorted(sizes, reverse=True):
            ours = bench.ours(plan_for(tokens))
            compare(bench, ours, theirs, tokens)
            turns = [bench.calls(kernel, tokens, "uniform") for kernel in (ours, theirs)]
            times[tokens] = _medians(clock, turns)
            bench.forget_batches()
        expect_idle(clock)
    except torch.OutOfMemoryError as error:
        raise NoVerdictError("too little of the GPU's memory is free") from error
    except RuntimeError as error:  # A kernel that cannot be captured, or that faults in a graph.
        raise NoVerdictError(one_line(error)) from error
    called = {size: pair for size, pair in sorted(times.items()) if pair}
    if len(called) < _LEAST_CALLED * len(sizes):
        raise NoVerdictError(f"the times vary too much at {len(sizes) - len(called)} batch sizes")
    return list(called), [t[0] for t in called.values()], [t[1] for t in called.values()]


def compare(bench: LayerBench, ours: Kernel, theirs: Kernel, tokens: int) -> None:
    """Run both kernels on one batch. Raises NoVerdictError unless their results agree."""
    batch = bench.batches(tokens, "uniform")[0]
    expected = tensors_in(ours[0](batch))
    try:
        actual = tensors_in(theirs[0](batch))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The engines' kernels fail with errors of every type.
        failure = f"the engine's kernel failed at {tokens} tokens: {one_line(error)}"
        raise EngineKernelError(failure) from error
    if difference := why_differ(expected, actual, bench.error_limit):
        raise DisagreementError(f"{difference} at {tokens} tokens")


def why_differ(ours: list[torch.Tensor], theirs: list[torch.Tensor], limit: float) -> str | None:
    """Say so if two kernels' outputs are further apart than the limit. A NaN is."""
    is_alike = [a.numel() for a in ours] == [b.numel() for b in theirs]
    pairs = zip(ours, theirs, strict=True)
    if is_alike and all(_norm(b.reshape(a.shape) - a) <= limit * _norm(a) for a, b in pairs):
        return None
    return f"the two kernels' results differ by over {limit:.0%}"


def _norm(tensor: torch.Tensor) -> float:
    return tensor.norm(dtype=torch.float32).item()


def _medians(clock: card.Clock, turns: list[list[card.Call]]) -> tuple[float, float] | None:
    for _ in range(_TRIES):
        ours, theirs = clock.in_turns(turns)
        low, middle, high = statistics.quantiles(b / a for a, b in zip(ours, theirs, strict=True))
        spread, medians = (
            (high - low) / middle,
            (statistics.median(ours), statistics.median(theirs)),
        )
        delay = max(medians[0] / min(ours), medians[1] / min(theirs))
        limit = _MOST_SPREAD if low < LEAST_GAIN < high else _MOST_CLEAR_SPREAD
        if spread <= limit and delay <= _MOST_DELAY:
            return round(medians[0], 2), round(medians[1], 2)
    return None


def expect_idle(clock: card.Clock) -> None:
    if clock.is_shared():
        raise NoVerdictError("another process is busy on the GPU")
