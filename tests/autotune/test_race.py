"""The race at a layer's first call, on a card whose clock is made up."""

import errno
import itertools

import pytest
import torch

from sm12x_plugin.autotune import server as servers
from sm12x_plugin.autotune.experts import try_experts
from sm12x_plugin.autotune.faults import GpuFaultError
from sm12x_plugin.autotune.server import Serving, Task
from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import Layout
from sm12x_plugin.core.worker import Failure
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.policy.options import setting_without
from tests.layers import normal_case
from tests.measuring import InThisProcess, TorchEngine, fake_race
from tests.support.servers import PlainServer
from tests.support.tunings import path_here

SHAPE = MoeSpec(4, 2, 128, 32)
THEIRS = Baseline(
    "Theirs", False, requantizes=False, layout=Layout.AS_LOADED, engine="e", backend="b"
)
SERVING = Serving(largest=12)


@pytest.fixture
def server(cache, monkeypatch):
    """`start` gives the batch sizes that our kernels then run. The reference stands in for them."""
    clock = fake_race(monkeypatch)
    monkeypatch.setattr(
        moe_op, "execute", lambda layer, batch, out, *_: out.copy_(reference_moe(layer, batch))
    )

    def start(rival=reference_moe, serving=SERVING):
        cache()
        server, ours = PlainServer(serving), []
        clock.sizes, clock.log, clock.warnings = [], server.lines, server.warnings
        for tokens in range(12, 0, -1):
            layer, batch = normal_case(SHAPE, "block", tokens)
            if try_experts(server, layer, batch, torch.empty_like(batch.x), THEIRS, rival):
                ours.insert(0, tokens)
        server.end_the_start()
        clock.status, clock.expect_to_serve = server.status, server.expect_to_serve
        return ours

    clock.start = start
    return clock


def test_each_size_goes_to_the_faster_kernel_and_later_starts_time_nothing(server):
    server.theirs = {1: 20.0, 2: 10.1, 4: 20.0, 8: 5.0, 12: 12.0}.get
    assert server.start() == [1, 2, 3, 4, 5, 10, 11, 12]
    assert server.sizes == [12, 8, 4, 2, 1] and not server.warnings()
    assert [line for _, line in server.log[:2]] == [
        f"compiling and checking {SHAPE}",
        f"timing {SHAPE} against Theirs",
    ]
    table = server.log[-1][1]
    assert [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()[3:]] == [
        [SHAPE.key, "1 to 4", "10.0 to 10.0", "20.0 to 20.0", "sm12x"],
        [SHAPE.key, "8", "10.0", "5.0", "Theirs"],
        [SHAPE.key, "12", "10.0", "12.0", "sm12x"],
    ]

    server.theirs = lambda _: 1.0
    assert server.start() == [1, 2, 3, 4, 5, 10, 11, 12]
    assert server.sizes == [] and server.log[-1][1] == table


def test_a_start_from_a_read_only_cache_times_nothing_and_chooses_alike(server, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    server.theirs = lambda tokens: 20.0 if tokens < 4 else 5.0
    ours, served = server.start(), server.status.served
    for writer in ("write", "lock", "make_folder"):
        monkeypatch.setattr(f"sm12x_plugin.core.cache.{writer}", refuse)
    assert (server.start(), server.status.served) == (ours, served) and ours == [1, 2]
    assert server.sizes == [] and not server.warnings()
    assert not any("timing" in line for _, line in server.log)


def test_the_status_has_each_sizes_kernel_and_counts_what_failed(server):
    server.theirs = lambda tokens: 20.0 if tokens < 4 else 5.0
    server.start()
    assert [row[1:] for row in server.status.served] == [
        ("1 to 2", "sm12x"),
        ("3 or more", "Theirs"),
    ]
    assert server.status.declined == server.status.failed_checks == []
    server.start(lambda _, batch: batch.x)
    assert [row[1:] for row in server.status.served] == [("1 or more", "Theirs")]
    assert len(server.status.declined) == len(server.status.failed_checks) == 1


def test_a_start_fails_only_if_our_kernels_are_required_and_run_nothing(server, monkeypatch):
    server.start(lambda _, batch: batch.x)
    server.expect_to_serve()
    monkeypatch.setenv("SM12X_REQUIRE", "1")
    with pytest.raises(RuntimeError, match=r"SM12X_REQUIRE is set.*results differ"):
        server.expect_to_serve()
    server.start()
    server.expect_to_serve()


def test_one_size_that_is_too_close_to_call_goes_by_its_neighbours(server):
    wavering = itertools.cycle([9.7, 10.7])
    server.theirs = lambda tokens: next(wavering) if tokens == 2 else 5.0
    assert server.start() == [] and not server.warnings()
    assert tuning.read(path_here()).timings[0].tokens == [1, 4, 8, 12]


def test_a_slower_kernel_of_ours_loses_the_layer(server):
    server.ours = lambda _: 40.0
    assert server.start() == []
    assert any("own kernel runs this layer: on this card" in line for _, line in server.log)


@pytest.mark.parametrize("disabled", ["", "race"])
def test_a_disagreement_declines_the_layer_at_every_start(server, monkeypatch, disabled):
    assert len(server.start()) == 12
    monkeypatch.setenv("SM12X_DISABLE", disabled)
    assert server.start(lambda _, batch: batch.x) == []
    assert ["results differ" in line for line in server.warnings()] == [True]


def test_so_does_one_that_only_the_race_finds(server):
    def wrong_when_large(layer, batch):
        return batch.x if len(batch.x) > 8 else reference_moe(layer, batch)

    assert server.start(wrong_when_large) == server.start(wrong_when_large) == []
    assert ["differ by over 20% at 12 tokens" in line for line in server.warnings()] == [True]


def test_leaving_an_op_out_changes_nothing_for_the_others(server, monkeypatch):
    server.theirs = lambda tokens: 20.0 if tokens == 1 else 5.0
    monkeypatch.setenv("SM12X_OPS", "moe,mhc")
    assert server.start() == [1]
    assert setting_without("mhc") == "SM12X_OPS=moe"
    monkeypatch.setenv("SM12X_PREFER", "moe")
    assert len(server.start()) == 12


def short_of_memory(layer, batch):
    if len(batch.x) > 8:
        raise torch.OutOfMemoryError
    return reference_moe(layer, batch)


def fails(*_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("busy", "another process is busy"),
        ("noisy", "the times vary too much at 5 batch sizes"),
        ("interrupted", "the times vary too much at 5 batch sizes"),
        ("no graph", "RuntimeError: no kernel image"),
        ("read-only", "its result could not be kept"),
        ("pooled", "a pool of its own"),
        (fails, "the engine's kernel failed at 12 tokens: RuntimeError: no kernel image"),
        (short_of_memory, "memory is free"),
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
    assert len(timing.tokens) == 4 and 4 not in timing.tokens


@pytest.mark.parametrize("setting", [("SM12X_DISABLE", "race"), ("SM12X_PREFER", "moe")])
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


@pytest.mark.parametrize(
    ("failure", "waits"),
    [(Failure("too slow", timed_out=True), 1), (Failure("no room", transient=True), 2)],
)
def test_a_baseline_that_fails_on_a_made_up_layer_is_waited_for_once_a_release(
    server, cache, monkeypatch, failure, waits
):
    class Failing(InThisProcess):
        def call(self, *args, seconds):
            calls.append(args)
            return failure

    def start(baseline):
        cache()
        (new := PlainServer(SERVING, engine=TorchEngine("b"))).race_before_loading(
            SHAPE, baseline, None
        )
        return new.decide(SHAPE, baseline)

    monkeypatch.setattr(servers, "Worker", Failing)
    calls, baseline = [], THEIRS._replace(layout=None)
    first, second = start(baseline), start(baseline)
    assert first.takes and second.takes and len(calls) == waits
    assert ("its race failed (too slow)" in second.why) == failure.timed_out
    start(baseline._replace(release="next"))
    assert len(calls) == waits + 1


def test_postponed_work_never_runs_inside_other_postponed_work():
    """Or one rank might begin the next layer's check while another is still in this one's."""
    server, order = PlainServer(), []

    def calls_a_layer():
        server.run_postponed()
        order.append("first")

    server.postponed += [Task(bool, calls_a_layer), Task(bool, lambda: order.append("second"))]
    server.run_postponed()
    assert order == ["first", "second"]
