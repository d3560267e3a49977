"""A whole run, and what it prints."""

import collections
import contextlib
import hashlib
import time
from collections.abc import Sequence

from sm12x_plugin import __version__
from sm12x_plugin.common import tuning
from sm12x_plugin.common.schedules import knobs_of
from sm12x_plugin.measure import jobs
from sm12x_plugin.measure.cases import case_of
from sm12x_plugin.measure.station import Station
from sm12x_plugin.measure.subject import Subject, title
from sm12x_plugin.measure.worker import Failure
from sm12x_plugin.policy.layers import ModelLayer
from sm12x_plugin.tune import rivals
from sm12x_plugin.tune.compiler import Compiler
from sm12x_plugin.tune.journal import Journal
from sm12x_plugin.tune.search import SIZES, Contest, search
from sm12x_plugin.tune.trials import TOO_LARGE, Trials


def tune(subject: Subject, station: Station) -> bool:
    """Whether every layer was tuned. Raises OSError or ValueError if results cannot be stored."""
    started, path = time.monotonic(), station.tuning_path
    tuning.check_writable(path)
    print(f"Tuning {title(subject.name, subject.ranks)} on {station.card}", flush=True)
    for reason in subject.left_out:
        print(f"Left out: {reason}")
    run_id = hashlib.sha256(repr((__version__, subject.layers)).encode()).hexdigest()[:16]
    journal = Journal(path.with_suffix(f".{run_id}.progress"))
    if journal.results:
        print(f"Resuming after {len(journal.results)} trials", flush=True)

    layers = [layer for layer in subject.layers if _fits(layer, station)]
    with contextlib.closing(Compiler(station.untuned)) as compiler:
        trials = Trials(station, compiler, journal)
        contests = search(layers, station.untuned, trials.measure)
    _print_skipped(trials)
    by_layer = {layer: [c for c in contests if c.layer == layer] for layer in layers}
    plans = {case_of(layer).shape.name: _steps(found) for layer, found in by_layer.items()}
    tuning.save(path, plans, {})

    device = station.device(tuning.Tuning(path, plans))
    print(f"\nSpeed against the untuned plan at {', '.join(map(str, SIZES))} tokens:")
    for layer, found in by_layer.items():
        print(f"\n{layer.role}: {case_of(layer).name}\n  {_gains(found)}", flush=True)
        for engine in subject.engines:
            for finding in rivals.compare(station, device, layer, engine):
                tuning.save(path, {}, {finding.key: finding.faster})
                print(f"  {finding.message}", flush=True)
    journal.discard()
    print(f"\nDone in {time.monotonic() - started:.0f} s. A server's next start reads {path}")
    return layers == subject.layers and all(contest.gain for contest in contests)


def _fits(layer: ModelLayer, station: Station) -> bool:
    """Otherwise each of the layer's trials would fail in turn."""
    result = station.worker.call(jobs.work, layer, [(SIZES[-1], "uniform")])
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
