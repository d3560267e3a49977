"""A whole run, and what it prints."""

import collections
import contextlib
import hashlib
import time
from collections.abc import Sequence

from sm12x_plugin import __version__
from sm12x_plugin.bench import jobs
from sm12x_plugin.bench.gpu_runner import GpuRunner
from sm12x_plugin.bench.ops import case_of
from sm12x_plugin.bench.tune import baselines
from sm12x_plugin.bench.tune.compiler import Compiler
from sm12x_plugin.bench.tune.search import SIZES, Contest, search
from sm12x_plugin.bench.tune.trials import TOO_LARGE, Journal, Trials
from sm12x_plugin.bench.worker import Failure
from sm12x_plugin.bench.workload import Workload, title
from sm12x_plugin.core import tuning
from sm12x_plugin.policy.layers import ModelLayer
from sm12x_plugin.runtime.schedules import knobs_of


def tune(workload: Workload, runner: GpuRunner) -> bool:
    """Whether every layer was tuned. Raises OSError or ValueError if results cannot be stored."""
    started, path = time.monotonic(), runner.tuning_path
    tuning.check_writable(path)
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
    by_layer = {layer: [c for c in contests if c.layer == layer] for layer in layers}
    plans = {case_of(layer).shape.name: _steps(found) for layer, found in by_layer.items()}
    tuning.save(path, plans, {})

    device = runner.device(tuning.Tuning(path, plans))
    print(f"\nSpeed against the untuned plan at {', '.join(map(str, SIZES))} tokens:")
    for layer, found in by_layer.items():
        print(f"\n{layer.role}: {case_of(layer).name}\n  {_gains(found)}", flush=True)
        for engine in workload.engines:
            for finding in baselines.compare(runner, device, layer, engine):
                tuning.save(path, {}, {finding.key: finding.faster})
                print(f"  {finding.message}", flush=True)
    journal.discard()
    print(f"\nDone in {time.monotonic() - started:.0f} s. A server's next start reads {path}")
    return layers == workload.layers and all(contest.gain for contest in contests)


def _fits(layer: ModelLayer, runner: GpuRunner) -> bool:
    """Otherwise each of the layer's trials would fail in turn."""
    result = runner.worker.call(jobs.work, layer, [(SIZES[-1], "uniform")])
    if isinstance(result, Failure):
        print(f"Not tuned: {case_of(layer).name}: {result.reason}")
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
