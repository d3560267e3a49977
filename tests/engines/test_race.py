"""The race at a layer's first call, on a card whose clock is made up."""

import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from sm12x_plugin.core import tuning
from sm12x_plugin.core.layers import LinearSpec, MoeSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines import race
from sm12x_plugin.engines.chooser import Chooser
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.measure import jobs
from sm12x_plugin.moe import op as moe_op
from sm12x_plugin.moe.reference import reference_moe
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.verify.faults import GpuFaultError
from tests.layers import DEVICE, normal_case
from tests.measuring import fake_race
from tests.support.tunings import path_here

SHAPE = MoeSpec(4, 2, 128, 32)
THEIRS = Baseline("Theirs", False, requantizes=False, same_weights=True, engine="e", backend="b")
SERVING = race.Serving((1, 3, 6), largest=12)


@pytest.fixture
def server(cache, monkeypatch):
    """`start` gives the batch sizes that our kernels then run. The reference stands in for them."""
    clock = fake_race(monkeypatch)
    monkeypatch.setattr(
        moe_op, "execute", lambda layer, batch, out, *_: out.copy_(reference_moe(layer, batch))
    )

    def start(rival=reference_moe, serving=SERVING):
        cache()
        monkeypatch.setattr(race, "results", race.Results())
        clock.sizes, clock.log = [], []

        def log(level, line):
            clock.log.append((level, line))

        chooser = Chooser(log, lambda _: (12, 0), Options.from_environment, lambda: serving)
        plans, ours = CheckedPlans(chooser, Names("ours", "theirs")), []
        for tokens in range(12, 0, -1):
            layer, batch = normal_case(SHAPE, "block", tokens)
            if plans.try_moe(layer, batch, torch.empty_like(batch.x), THEIRS, rival=rival):
                ours.insert(0, tokens)
        race.results.show(log)
        return ours

    clock.start = start
    clock.warnings = lambda: [line for level, line in clock.log if level >= logging.WARNING]
    return clock


def test_each_size_goes_to_the_faster_kernel_and_later_starts_time_nothing(server):
    server.theirs = {1: 20.0, 2: 10.2, 3: 20.0, 4: 20.0, 6: 5.0, 8: 5.0, 12: 10.4}.get
    assert server.start() == [1, 3, 4, 10, 11, 12]
    assert server.sizes == [12, 8, 6, 4, 3, 2, 1] and not server.warnings()
    table = server.log[-1][1]
    assert [line.removeprefix(f"  {SHAPE.key}").split() for line in table.splitlines()[2:]] == [
        ["1", "10.0", "20.0", "sm12x"],
        ["2", "10.0", "10.2", "Theirs"],
        ["3", "to", "4", "10.0", "to", "10.0", "20.0", "to", "20.0", "sm12x"],
        ["6", "to", "8", "10.0", "to", "10.0", "5.0", "to", "5.0", "Theirs"],
        ["12", "10.0", "10.4", "sm12x"],
    ]
    server.theirs = lambda _: 1.0
    assert server.start() == [1, 3, 4, 10, 11, 12]
    assert server.sizes == [] and server.log[-1][1] == table


def test_one_size_that_is_too_close_to_call_goes_by_its_neighbours(server):
    wavering = itertools.cycle([9.7, 10.7])
    server.theirs = lambda tokens: next(wavering) if tokens == 3 else 5.0
    assert server.start() == [] and not server.warnings()
    assert tuning.read(path_here()).timings[0].tokens == [1, 2, 4, 6, 8, 12]


def test_a_slower_kernel_of_ours_loses_the_layer(server):
    server.ours = lambda _: 40.0
    assert server.start() == []
    assert any("theirs runs this layer: on this card" in line for _, line in server.log)


def fails(*_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("busy", "another process is busy"),
        ("noisy", "the times vary too much at 7 batch sizes"),
        ("interrupted", "the times vary too much at 7 batch sizes"),
        ("no graph", "RuntimeError: no kernel image"),
        ("read-only", "its result could not be kept"),
        ("pooled", "a pool of its own"),
        (fails, "the engine's kernel failed at 12 tokens: RuntimeError: no kernel image"),
        (lambda _, batch: batch.x, "results differ"),
        (mock.Mock(side_effect=torch.OutOfMemoryError), "memory is free"),
    ],
    ids=lambda value: value if isinstance(value, str) else "rival",
)
def test_without_a_verdict_the_default_holds_and_nothing_is_stored(
    server, monkeypatch, trouble, words
):
    # Another process's slices of time can land on most of one kernel's rounds.
    times = {"noisy": [9.7, 10.7], "interrupted": [5.0, *[20.0] * 8]}.get(trouble, [5.0])
    rounds = itertools.cycle(times)
    server.theirs = lambda _: next(rounds)
    server.theirs = fails if trouble == "no graph" else server.theirs
    server.is_busy = trouble == "busy"
    with monkeypatch.context() as during:
        if trouble == "read-only":
            during.setenv("SM12X_CACHE_DIR", "/proc/sm12x")
        rival = trouble if callable(trouble) else reference_moe
        assert len(server.start(rival, SERVING._replace(is_pooled=trouble == "pooled"))) == 12
    (line,) = server.warnings()
    assert words in line and "By default, the plugin takes FP8 block" in line
    assert not tuning.read(path_here()).timings
    server.theirs, server.is_busy = lambda _: 5.0, False
    assert server.start() == []


def test_one_disturbed_size_goes_by_its_neighbours(server):
    disturbed = itertools.cycle([5.0, *[20.0] * 8])
    server.theirs = lambda tokens: next(disturbed) if tokens == 4 else 5.0
    assert server.start() == [] and not server.warnings()
    (timing,) = tuning.read(path_here()).timings
    assert len(timing.tokens) == 6 and 4 not in timing.tokens


@pytest.mark.parametrize("setting", [("SM12X_DISABLE", "race"), ("SM12X_OPS", "moe")])
def test_a_switch_turns_the_race_off(server, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    assert len(server.start(fails)) == 12 and not server.sizes and not server.warnings()


def test_a_hang_stops_the_start_and_the_next_avoids_that_variant(server, monkeypatch):
    def hanging(layer, batch, out, plan, memory=None):
        if plan.decode:
            raise TimeoutError("it did not finish in 60 s")
        return execute(layer, batch, out, plan)

    execute = moe_op.execute
    monkeypatch.setattr(moe_op, "execute", hanging)
    with pytest.raises(GpuFaultError, match=r"moe block decode-early.*start again.*SM12X_"):
        server.start()
    assert server.start() == list(range(2, 13))
    assert "it failed before" in server.warnings()[0]


@pytest.mark.parametrize("has_verdict", [True, False])
def test_ranks_take_turns_and_only_the_first_measures_a_layer(cache, has_verdict):
    layers, measured, busy = [LinearSpec(n, 128) for n in (1, 2, 3)], [], threading.Lock()

    def rank(index):
        reasons = []
        for layer in layers[index % 3 :] + layers[: index % 3]:

            def measure(layer=layer):
                assert busy.acquire(blocking=False)
                measured.append(layer)
                threading.Event().wait(0.02)
                busy.release()
                if not has_verdict:
                    raise race.NoVerdictError("it is busy")
                return jobs.timing_of(layer, THEIRS, "Theirs", [1], [1.0], [2.0])

            turn = race.Turn(DEVICE, None)
            with turn.held():
                if not any(t.layer == layer.key for t in race.timings_of(DEVICE)):
                    reasons.append(turn.run(layer, THEIRS, measure))
        return reasons

    with ThreadPoolExecutor(4) as ranks:
        reasons = [reason for each in ranks.map(rank, range(4)) for reason in each]
    assert sorted(measured) == layers
    assert reasons == ([None] * 3 if has_verdict else ["it is busy"] * 12)
    assert len(tuning.read(path_here()).timings) == 3 * has_verdict
