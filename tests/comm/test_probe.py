"""The real probes, on processes that have only a CPU."""

import json

import pytest
import torch

from sm12x_plugin.bench import links
from sm12x_plugin.cli import main
from sm12x_plugin.comm import probe, topology
from tests.conftest import ON_GPU


@pytest.mark.skipif(ON_GPU, reason="its kernels would need the interpreter")
@pytest.mark.exhaustive
def test_both_all_reduces_are_timed_once_the_links_have_passed(cache, monkeypatch, capsys):
    monkeypatch.setattr(links, "_indices", lambda _: range(2))
    monkeypatch.setattr(probe, "device", lambda _: "cpu")
    monkeypatch.setattr(topology, "slots", list)
    assert main(["bench", "--all-reduce", "--tokens", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["sizes"]
    assert report["variables"] == {} and 0.005 < row["int8_error"] < 0.01
    assert row["nccl_microseconds"] > 0 < row["int8_microseconds"]


def test_a_copy_that_loses_data_is_noticed(monkeypatch):
    copy = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda out, x: copy(out[:-3], x[:-3]))
    with pytest.raises(probe.CorruptionError, match="3 of 16777216 words"):
        probe.copy("cpu", "cpu")


def test_bench_refuses_the_flags_for_layers(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--all-reduce", "--peers", "triton"])
    assert "only --tokens and --json" in capsys.readouterr().err
