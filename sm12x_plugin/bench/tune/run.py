"""A whole run, and what it prints."""

import collections
import contextlib
import functools
import hashlib
import time
from collections.abc import Sequence
from types import ModuleType

from sm12x_plugin import __version__
from sm12x_plugin.bench.gpu_runner import GpuRunner
from sm12x_plugin.bench.tune.compiler import Compiler
from sm12x_plugin.bench.tune.search import SIZES, Contest, search
from sm12x_plugin.bench.tune.trials import TOO_LARGE, Journal, Trials
from sm12x_plugin.bench.workload import Workload, title
from sm12x_plugin.core import tuning
from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.measure import jobs
from sm12x_plugin.measure.worker import Failure
from sm12x_plugin.policy.select import HANDOVER, select
from sm12x_plugin.runtime.schedules import knobs_of

_SECONDS_A_BASELINE = 120


def tune(workload: Workload, runner: GpuRunner) -> bool:
    """Whether every layer was tuned. Raises OSError or ValueError if results cannot be stored."""
    started, path = time.monotonic(), runner.tuning_path
    tuning.check_writable(path)
    if isinstance(busy := runner.worker.call(jobs.why_busy), str):
        raise OSError(f"{busy}, so its times would be wrong")
    print(f"Tuning {title(workload.name, workload.ranks)} on {runner.card}", flush=True)
    for reason in workload.left_out:
        print(f"Left out: {reason}")
    run_id = hashlib.sha256(repr((__version__, workload.layers)).encode()).hexdigest()[:16]
    journal = Journal(path.with_suffix(f".{run_id}.progress"))
    if journal.results:
        print(f"Resuming after {len(journal.results)} trials", flush=True)

    layers = [layer for layer in workload.layers if _fits(layer, runner)]
    with contextlib.closing(Compiler(runner.untuned)) as compiler:
        trials = Trials(runner, compiler, journal)
        contests = search(layers, runner.untuned, trials.measure)
    _print_skipped(trials)
    for layer in trials.unfinished:
        print(f"Not tuned, and left as it was: {layer.key}. The same command tries it again")
        layers.remove(layer)
    by_layer = {layer: [c for c in contests if c.layer == layer] for layer in layers}
    plans = {layer.key: _steps(found) for layer, found in by_layer.items()}
    tuning.save_plans(path, plans)

    runner.worker.close()  # The next one reads the new plans.
    print(f"\nSpeed against the untuned plan at {', '.join(map(str, SIZES))} tokens:")
    for layer, found in by_layer.items():
        print(f"\n{workload.layers[layer]}: {layer.key}\n  {_gains(found)}", flush=True)
        for engine in workload.engines:
            for backend in engine.displaced(layer):
                if _compare(runner, layer, engine, backend):
                    break
    if not trials.unfinished:
        journal.discard()
    print(f"\nDone in {time.monotonic() - started:.0f} s. A server's next start reads {path}")
    return layers == list(workload.layers) and all(contest.gain for contest in contests)


def _compare(runner: GpuRunner, layer: LayerSpec, engine: ModuleType, backend: str) -> bool:
    """Race the two kernels as a first start does, and store the result.

    False asks for the next backend. Only one that cannot run loses its earlier timing.
    """
    save = functools.partial(tuning.save_timing, runner.tuning_path, layer, engine.PACKAGE, backend)
    timing = runner.race(layer, engine, backend, sorted({*SIZES, HANDOVER}), _SECONDS_A_BASELINE)
    if isinstance(timing, Failure):
        print(f"  {engine.NAME}'s {backend} was not timed: {timing.reason}", flush=True)
        if not timing.transient:
            save()
        return timing.transient
    save(timing)
    baseline = engine.describe(layer, backend, timing.kernel)
    choice = select(layer, runner.card, Options(force=True), baseline, [timing])
    outcome = f"runs this layer{choice.when}" if choice.takes else "leaves it this layer"
    print(
        f"  {engine.NAME}'s {timing.kernel} is {timing.speedup:.2f}x as fast; the plugin {outcome}"
    )
    return True


def _fits(layer: LayerSpec, runner: GpuRunner) -> bool:
    """Otherwise each of the layer's trials would fail in turn."""
    result = runner.worker.call(jobs.work, layer, [(SIZES[-1], "uniform")])
    if isinstance(result, Failure):
        print(f"Not tuned: {layer.key}: {result.reason}")
    return not isinstance(result, Failure)


def _steps(contests: Sequence[Contest]) -> list[tuning.Step]:
    winners = (contest for contest in contests if contest.best != contest.planned)
    return [tuning.Step(c.fewest_tokens, c.most_tokens, knobs_of(c.best)) for c in winners]


def _gains(contests: Sequence[Contest]) -> str:
    words = {0: "all-failed", float("inf"): "untuned-failed"}
    text = "  ".join(words.get(contest.gain, f"{contest.gain:.2f}x") for contest in contests)
    plain = [c.tokens for c in contests if c.planned.block_scaled_mma > c.best.block_scaled_mma]
    return f"{text}; on the plain MMA at {', '.join(map(str, plain))}" if plain else text


def _print_skipped(trials: Trials) -> None:
    counts = collections.Counter(trials.skipped.values())
    if pruned := counts.pop(TOO_LARGE, 0):
        print(f"Pruned {pruned} plans that do not fit the card's shared memory")
    for reason, count in counts.most_common():
        print(f"Skipped {count}: {reason}")
