"""An op that another package registers appears everywhere, with no other change."""

import json
from pathlib import Path

import pytest
import torch

from sm12x_plugin import ops
from sm12x_plugin.autotune.bind import try_run
from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.autotune.server import Serving
from sm12x_plugin.bench.tune import run
from sm12x_plugin.cli import main
from sm12x_plugin.core import tuning
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.policy.options import Options, setting_without
from tests.doctor.conftest import no_engine  # noqa: F401
from tests.layers import DEVICE
from tests.measuring import CARD, TorchEngine, fake_card, fake_race, small_model
from tests.support.servers import PlainServer

KEY = "store W=256 context=64"


@pytest.fixture(autouse=True)
def spec(cache, monkeypatch):
    """Install the package, for this process and for its workers."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "toy")
    monkeypatch.setattr(ops, "_found", {})
    return ops.spec_type("store")(256, 64)


@pytest.fixture
def model(tmp_path):
    """The built-in ops take none of its layers."""
    return small_model(tmp_path, None, n_routed_experts=None)


def test_the_variables_know_it(monkeypatch):
    assert setting_without("mhc") == "SM12X_OPS=moe,linear,moe_block,attention,store"
    monkeypatch.setenv("SM12X_PREFER", "store")
    assert Options.from_environment().prefer == ("store",)


def test_check_runs_it(monkeypatch, capsys):
    for op in ("moe", "linear", "mhc", "moe_block", "attention"):  # They would take a minute.
        monkeypatch.setattr(ops.spec_type(op), "examples", lambda full_size: {})
    assert main(["check"]) == 0
    assert "store  1         0.0e+00          ok" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", ["an index", "the cache"])
def test_the_self_check_reads_its_indices_and_what_it_writes_to(spec, wrong, monkeypatch):
    def faulty(weights, batch, plan, out):
        out = op.reference(weights, batch)
        (out.largest if wrong == "an index" else weights.cache)[-1] += 1
        return out

    op = type(op_for(spec)).of(spec)
    assert self_check(op, DEVICE, largest=8).passed
    monkeypatch.setattr(op, "run", faulty)
    assert not self_check(op, DEVICE, largest=8).passed


def test_bench_times_it_at_the_sizes_that_it_takes(model, monkeypatch, capsys):
    fake_card(monkeypatch).engines.append(TorchEngine("fine"))
    assert main(["bench", model, "--json", "--tokens", "1", "8", "64"]) == 0
    (table,) = json.loads(capsys.readouterr().out)["layers"]
    assert (table["op"], table["shape"], len(table["floor"])) == ("store", KEY, 2)
    assert [row["microseconds"] for row in table["kernels"]] == [[100, 100], [200, 200]]
    assert main(["bench", model, "--tokens", "1", "64"]) == 0
    assert "| store | unquantized | torch fine | 1      | 2.00x |" in capsys.readouterr().out


def test_tune_finds_its_best_plan_and_races_it(model, monkeypatch):
    clock = fake_card(monkeypatch)
    clock.cost = lambda plan: 100.0 / plan.warps
    clock.engines.append(TorchEngine("fine"))
    monkeypatch.setattr(run.Compiler, "build_all", lambda _, plans: [1000] * len(plans))
    assert main(["tune", model]) == 0
    stored = tuning.read(tuning.path_for(CARD.capability, CARD.sm_count, CARD.triton))
    assert [step.plan for step in stored.plans[KEY]] == [{"warps": 8}] * 2
    assert [(timing.layer, timing.tokens) for timing in stored.timings] == [(KEY, [1, 2, 4, 8])]


def test_doctor_lists_it(model, capsys):
    assert main(["doctor", model, "--gpu", "12.0"]) == 0
    assert KEY in capsys.readouterr().out


def test_a_server_races_it_and_leaves_the_real_cache_alone(spec, monkeypatch):
    fake_race(monkeypatch).theirs = lambda tokens: 20.0 if tokens < 4 else 5.0
    op, generator = op_for(spec), torch.Generator(DEVICE).manual_seed(0)
    server, weights = PlainServer(Serving(8192)), op.weights(generator)
    baseline = TorchEngine("fine").baseline("store", "unquantized", "fine")
    expected = op.copy(weights)
    for tokens, is_ours in ((2, True), (8, False)):
        batch = next(op.batches(tokens, "uniform", generator))
        out = try_run(server, spec, weights, batch, baseline, op.reference)
        assert (out is not None) == is_ours
        if is_ours:
            assert torch.equal(out.largest, op.reference(expected, batch).largest)
        assert torch.equal(weights.cache, expected.cache)
    assert not server.warnings() and "at 1 to 2 tokens" in server.lines[-1][1]
