"""A whole run, and what it prints."""

import collections
import contextlib
import hashlib
import time
from collections.abc import Sequence

from sm12x_plugin import __version__
from sm12x_plugin.autotune import jobs
from sm12x_plugin.autotune.timing import name_race, race_sizes
from sm12x_plugin.bench.gpu_runner import GpuRunner
from sm12x_plugin.bench.tune.compiler import Compiler
from sm12x_plugin.bench.tune.search import SIZES, Contest, search
from sm12x_plugin.bench.tune.trials import TOO_LARGE, Journal, Trials
from sm12x_plugin.bench.workload import Workload, title
from sm12x_plugin.core import tuning
from sm12x_plugin.core.spec import MODEL_ROUTING, Spec
from sm12x_plugin.core.worker import Failure
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.ops.base import uses_scaled_mma
from sm12x_plugin.policy.decide import decide
from sm12x_plugin.policy.options import Options
from sm12x_plugin.runtime.schedules import knobs_of

# The engines' usual largest batch.
_LARGEST = 8192


def tune(workload: Workload, runner: GpuRunner) -> bool:
    """Tune and race a model's layers, and return whether all were. Raises if it cannot save."""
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
            for backend in engine.defaults_for(layer):
                if _race(runner, layer, engine, backend):
                    break
    if not trials.unfinished:
        journal.discard()
    print(f"\nDone in {time.monotonic() - started:.0f} s. A server's next start reads {path}")
    return layers == list(workload.layers) and all(contest.gain for contest in contests)


def _race(runner: GpuRunner, layer: Spec, engine: Engine, backend: str) -> bool:
    """Race a backend as a first start does, and store the result. False asks for the next one."""
    sizes = race_sizes(min(_LARGEST, layer.max_tokens))
    timing = runner.on_baseline(jobs.race_baseline, layer, engine, backend, sizes)
    if isinstance(timing, Failure):
        print(f"  {engine.title}'s {backend} was not timed: {timing.reason}", flush=True)
        if not timing.transient:  # This release's timing no longer holds, and a start races again.
            race = tuning.Race(**name_race(layer, engine.identify(backend, backend)))
            tuning.save_race(runner.tuning_path, layer, race)
        return timing.transient
    tuning.save_race(runner.tuning_path, layer, timing)
    baseline = engine.baseline_of(layer, backend, timing.kernel)
    decision = decide(layer, runner.card, Options(True, (layer.op,)), baseline, [timing])
    outcome = f"runs this layer{decision.when}" if decision.takes else "leaves it this layer"
    speed = f"{timing.kernel} is {timing.engine_speedup:.2f}x as fast"
    print(f"  {engine.title}'s {speed}; the plugin {outcome}")
    return True


def _fits(layer: Spec, runner: GpuRunner) -> bool:
    """Return whether the card has room for a layer, whose trials would otherwise all fail."""
    result = runner.worker.call(
        jobs.work, layer, [(min(SIZES[-1], layer.max_tokens), MODEL_ROUTING)]
    )
    if isinstance(result, Failure):
        print(f"Not tuned: {layer.key}: {result.reason}")
    return not isinstance(result, Failure)


def _steps(contests: Sequence[Contest]) -> list[tuning.Step]:
    winners = (contest for contest in contests if contest.best != contest.planned)
    return [tuning.Step(c.fewest_tokens, c.most_tokens, knobs_of(c.best)) for c in winners]


def _gains(contests: Sequence[Contest]) -> str:
    words = {0: "all-failed", float("inf"): "untuned-failed"}
    text = "  ".join(words.get(contest.gain, f"{contest.gain:.2f}x") for contest in contests)
    plain = [c.tokens for c in contests if uses_scaled_mma(c.planned) > uses_scaled_mma(c.best)]
    return f"{text}; on the plain MMA at {', '.join(map(str, plain))}" if plain else text


def _print_skipped(trials: Trials) -> None:
    counts = collections.Counter(trials.skipped.values())
    if pruned := counts.pop(TOO_LARGE, 0):
        print(f"Pruned {pruned} plans that do not fit the card's shared memory")
    for reason, count in counts.most_common():
        print(f"Skipped {count}: {reason}")
