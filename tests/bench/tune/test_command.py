import json

import pytest
import torch

from sm12x_plugin.autotune import card, server
from sm12x_plugin.autotune.selfcheck import CheckReport
from sm12x_plugin.autotune.timing import name_race
from sm12x_plugin.bench import gpu_runner
from sm12x_plugin.bench.tune import run, search
from sm12x_plugin.cli import main
from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import FP8_CHANNEL
from sm12x_plugin.core.worker import Failure
from sm12x_plugin.ops.linear import op as linear_op
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.schedules import plans_in
from tests.measuring import CARD, InThisProcess, TorchEngine, fake_card, small_model
from tests.support.tunings import record

SHAPE = "linear N=256 K=512 blocks=128x128"


@pytest.fixture
def clock(cache, monkeypatch):
    """Tuning is for two small sizes, and `build` stands in for the compiler."""
    clock = fake_card(monkeypatch)
    clock.built, clock.build = [], lambda plan: 1000

    def build_all(_, candidates):
        clock.built += [plan for _, plan in candidates]
        return (clock.build(plan) for _, plan in candidates)

    monkeypatch.setattr(run.Compiler, "build_all", build_all)
    for module in (search, run):
        monkeypatch.setattr(module, "SIZES", (4, 8))
    monkeypatch.setattr(run, "race_sizes", lambda _: [4, 8])
    return clock


@pytest.fixture
def dense(tmp_path):
    return small_model(tmp_path, n_routed_experts=None, hidden_size=512, intermediate_size=128)


def path():
    return tuning.path_for(CARD.capability, CARD.sm_count, CARD.triton)


def stored():
    return json.loads(path().read_text())


def passes(op, device):
    plans = plans_in(op.schedule(device_of(device)))
    return CheckReport([], dict(zip(plans, plans, strict=True)))


def test_the_best_plan_is_stored_and_bench_then_runs_it(clock, dense, capsys):
    clock.cost = lambda plan: 100.0 - 20 * (plan.warps == 8) - 20 * (not plan.block_scaled_mma)
    assert main(["tune", dense]) == 0
    printed = capsys.readouterr()
    assert "1.67x  1.67x; on the plain MMA at 4, 8" in printed.out and str(path()) in printed.out
    assert "Compiling one change each: 100%" in printed.err
    plans = [step["plan"] for step in stored()["plans"][SHAPE]]
    assert [(plan["warps"], plan["block_scaled_mma"]) for plan in plans] == [(8, False)] * 2
    assert not list(path().parent.glob("*.progress"))

    assert main(["bench", dense, "--json", "--tokens", "1", "4"]) == 0
    table = json.loads(capsys.readouterr().out)["layers"][0]
    assert table["tuned"] and table["kernels"][0]["microseconds"] == [100, 60]


@pytest.mark.exhaustive
def test_candidates_that_fail_are_skipped_though_they_are_the_fastest(
    clock, dense, capsys, monkeypatch
):
    def cost(plan):
        if plan.band > 1:
            raise RuntimeError("illegal address")
        return 1.0 if plan.warps != 4 or plan.k > 128 else 100.0

    execute = linear_op.execute
    monkeypatch.setattr(linear_op, "execute", lambda *a: execute(*a) * (1 + (a[-1].warps == 8)))
    clock.cost = cost
    clock.build = lambda plan: Failure("ptxas fatal") if plan.warps == 2 else plan.k * 700
    assert main(["tune", dense]) == 0
    assert all(steps == [] for steps in stored()["plans"].values())
    printed = capsys.readouterr().out
    for reason in ("ptxas fatal", "illegal address", "error 1, limit 0.02", "shared memory"):
        assert reason in printed


def test_what_cannot_fit_is_not_even_compiled(clock, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run.jobs, "check", lambda *_: None)
    monkeypatch.setattr(card, "describe", lambda *_: CARD._replace(shared_bytes=60_000))
    assert main(["tune", small_model(tmp_path, "channel", hidden_size=4096)]) == 0
    assert "Pruned" in capsys.readouterr().out
    shape = MoeSpec(8, 2, 4096, 64, FP8_CHANNEL)
    assert max(plan.stage_bytes(shape) for plan in clock.built) <= 60_000


def test_an_interrupted_run_resumes(clock, dense, capsys, monkeypatch):
    def cost(plan):
        if len(clock.timed) == stop_at:
            raise KeyboardInterrupt
        return 100.0 - 20 * (plan.warps == 8)

    monkeypatch.setattr(run.jobs, "check", lambda *_: None)
    clock.cost, stop_at = cost, None
    assert main(["tune", dense]) == 0
    expected, trials = stored(), len(clock.timed)
    path().unlink()

    clock.timed, stop_at = [], 20
    assert main(["tune", dense]) == 130 and not path().exists()
    assert "the same command resumes" in capsys.readouterr().err
    (journal,) = path().parent.glob("*.progress")
    journal.write_bytes(journal.read_bytes()[:-4])  # As a power cut might leave it.
    clock.timed, stop_at = [], None
    assert main(["tune", dense]) == 0
    assert "Resuming after 18 trials" in capsys.readouterr().out
    assert (stored(), len(clock.timed)) == (expected, trials - 18)


@pytest.mark.parametrize(
    ("backend", "ours", "words"),
    [
        ("cutlass", 300.0, "cutlass kernel is 1.50x as fast; the plugin leaves it this layer"),
        ("cutlass", 204.0, "1.02x as fast; the plugin leaves it this layer"),
        ("cutlass", 150.0, "0.75x as fast; the plugin runs this layer"),
        ("lossy", 300.0, "1.50x as fast; the plugin runs this layer"),
        ("wrong", 300.0, "results differ"),
    ],
)
def test_both_kernels_times_replace_the_earlier_ones(
    clock, dense, capsys, monkeypatch, backend, ours, words
):
    monkeypatch.setattr(run.jobs, "check", lambda *_: None)
    monkeypatch.setattr(run.jobs, "self_check", passes)
    layer = LinearSpec(256, 512)
    tuning.save_plans(path(), {"another model's": []})
    record(layer, TorchEngine(backend).baseline("linear", "fp8", backend), path=path())
    clock.engines.append(TorchEngine("refused", backend))
    clock.cost = lambda plan: ours
    assert main(["tune", dense]) == 0
    assert words in capsys.readouterr().out
    fields = "kernel", "tokens", "plugin_microseconds", "engine_microseconds"
    found = [[t[name] for name in fields] for t in stored()["timings"] if t["layer"] == SHAPE]
    expected = [f"{backend} kernel", [4, 8], [ours] * 2, [200] * 2]
    assert found == ([] if backend == "wrong" else [expected])
    assert "another model's" in stored()["plans"]


def test_a_baseline_that_a_start_gave_up_on_is_given_longer(clock, dense, monkeypatch):
    class SlowToBuild(InThisProcess):
        def call(self, function, *args, seconds=0):
            if function is run.jobs.race_baseline and seconds <= server._SECONDS_FOR_A_BASELINE:
                return Failure("too slow", timed_out=True)
            return super().call(function, *args)

    monkeypatch.setattr(gpu_runner, "Worker", SlowToBuild)
    monkeypatch.setattr(run.jobs, "check", lambda *_: None)
    monkeypatch.setattr(run.jobs, "self_check", passes)
    layer, engine = LinearSpec(256, 512), TorchEngine("cutlass")
    race = name_race(layer, engine.baseline("linear", "fp8", "cutlass"))
    tuning.save_race(path(), layer, tuning.FailedRace(**race, reason="too slow"))
    clock.engines.append(engine)
    assert main(["tune", dense]) == 0
    assert not stored()["failed_races"] and SHAPE in [t["layer"] for t in stored()["timings"]]


def test_a_busy_card_is_not_timed(clock, dense, capsys):
    clock.is_busy = True
    assert main(["tune", dense]) == 1 and not clock.timed and not path().exists()
    assert "another process is busy on the GPU" in capsys.readouterr().err


def test_a_card_that_gets_busy_leaves_the_races_timing(clock, dense, monkeypatch):
    def cost(plan):
        clock.is_busy = True
        return 100.0

    monkeypatch.setattr(run.jobs, "check", lambda *_: None)
    record(
        LinearSpec(256, 512),
        TorchEngine("cutlass").baseline("linear", "fp8", "cutlass"),
        path=path(),
    )
    raced, clock.cost = stored()["timings"], cost
    clock.engines.append(TorchEngine("cutlass"))
    main(["tune", dense])
    assert stored()["timings"] == raced


def test_a_layer_that_does_not_fit_the_card_fails_the_run(clock, dense, capsys, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(run.jobs, "bench_for", out_of_memory)
    assert main(["tune", dense]) == 1
    assert f"Not tuned: {SHAPE}: MemoryError: no room" in capsys.readouterr().out
    assert clock.built == [] and stored()["plans"] == {}


def test_results_that_could_not_be_kept_are_not_measured(clock, dense, capsys, monkeypatch):
    path().parent.mkdir()
    path().write_text('{"version": 3}')
    assert main(["tune", dense]) == 1 and "needs a later release" in capsys.readouterr().err
    monkeypatch.setenv("SM12X_CACHE_DIR", str(path()))
    assert main(["tune", dense]) == 1 and "File exists" in capsys.readouterr().err
    assert clock.built == []


def test_trials_that_ran_out_of_memory_erase_nothing_and_are_tried_again(
    clock, dense, capsys, monkeypatch
):
    def busy(plan):
        if len(clock.timed) == stop_at:
            raise KeyboardInterrupt
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(run.jobs, "check", lambda *_: None)
    clock.cost = free = lambda plan: 100.0 - 20 * (plan.warps == 8)
    assert main(["tune", dense]) == 0
    tuned = stored()
    assert tuned["plans"][SHAPE]

    clock.cost, stop_at = busy, None
    assert main(["tune", dense]) == 1 and stored() == tuned
    assert f"left as it was: {SHAPE}" in capsys.readouterr().out
    path().unlink()
    clock.timed, stop_at = [], 20
    assert main(["tune", dense]) == 130
    clock.cost = free
    assert main(["tune", dense]) == 0 and stored() == tuned
