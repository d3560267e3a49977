import itertools
import json
import os
import subprocess
import sys

import pytest

from sm12x_plugin.autotune import jobs
from sm12x_plugin.bench import floor, gpu_runner, plot, presets, text
from sm12x_plugin.cli import main
from sm12x_plugin.core.spec import ROUTINGS
from sm12x_plugin.core.worker import Failure
from sm12x_plugin.ops.moe import op as moe_op
from tests.formats import CHANGES
from tests.measuring import InThisProcess, TorchEngine, fake_card, small_model


@pytest.fixture
def clock(cache, monkeypatch):
    return fake_card(monkeypatch)


@pytest.fixture
def bench(clock, capsys):
    def report(*arguments, status=0):
        assert main(["bench", "--json", *map(str, arguments)]) == status
        return json.loads(capsys.readouterr().out)

    return report


def test_a_whole_report(bench, clock, tmp_path):
    clock.engines.append(TorchEngine("fine", "refused", "crashes", "wrong"))
    report = bench(small_model(tmp_path), "--tokens", 5, 1, "--plot", tmp_path / "chart.png")
    assert report["tokens"] == [1, 5] and report["card"]["capability"] == "12.0"
    assert report["peaks"]["bytes_per_second"] == pytest.approx(2**17 / 200e-6)
    kinds = [(table["op"], table["routing"]) for table in report["layers"]]
    others = [(op, None) for op in ("linear", "linear", "moe_block")]
    assert kinds == [*(("moe", routing) for routing in ROUTINGS), *others]
    for table in report["layers"]:
        ours, fine, *others = table["kernels"]
        assert (ours["microseconds"], fine["microseconds"]) == ([100, 100], [200, 200])
        assert ours["worst_error"] < 0.02 and 0 < table["floor"][0] < table["floor"][1]
        assert [(row["problem"], row["microseconds"]) for row in others] == [
            ("ValueError: it needs another card", None),
            ("RuntimeError: illegal instruction", None),
            ("wrong kernel gives wrong numbers: at 5 tokens, a row is 100% off", None),
        ]
    means = [(mean["against"], mean["layers"], mean["speedup"]) for mean in report["speedups"]]
    assert means == [("torch fine", n, pytest.approx([2, 2])) for n in (1, 1, 1, 2, 1)]

    printed = text.render(report)
    for words in (
        "on A card",
        "vLLM is not installed",
        "| 2.00x | 2.00x |",
        "refused was not timed",
    ):
        assert words in printed
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    drawn = plot.draw(report).axes[0].lines[0].get_ydata()
    assert list(drawn) == pytest.approx([100 / least for least in report["layers"][0]["floor"]])


@pytest.mark.exhaustive
def test_an_nvfp4_checkpoint_is_timed_on_both_mmas(bench, clock, tmp_path):
    clock.engines.append(TorchEngine("fine", "wrong"))
    model = small_model(tmp_path, None, **CHANGES["modelopt-nvfp4"])
    report = bench(model, "--tokens", 1, 128, "--routing", "uniform")
    assert [table["format"] for table in report["layers"]] == ["NVFP4"] * 3
    for table in report["layers"]:
        ours, fine, wrong = table["kernels"]
        assert ours["microseconds"] == [100, 100] and not fine["problem"] and wrong["problem"]


def test_the_titles_of_a_chart_do_not_overlap(bench, tmp_path):
    report = bench(small_model(tmp_path, "channel"), "--tokens", 1, "--routing", "uniform")
    longest, role = max(presets.SUITES["suite"].items(), key=lambda pair: len(pair[1]))
    names = {"role": role, "shape": longest.key}
    figure = plot.draw(report | {"layers": [report["layers"][0] | names] * 4})
    figure.draw_without_rendering()
    titles = [axes.title.get_window_extent() for axes in figure.axes]
    assert not any(left.overlaps(right) for left, right in itertools.pairwise(titles))


def test_only_the_peers_that_are_named_are_tried(bench, clock, tmp_path, capsys):
    clock.engines.append(TorchEngine("fine", "crashes"))
    model = small_model(tmp_path, "channel")
    assert main(["bench", model, "--peers", "fien"]) == 2
    assert (
        "'fien' is not a backend for these layers; choose from crashes, fine"
        in capsys.readouterr().err
    )
    report = bench(model, "--tokens", 1, "--peers", "fine")
    assert [row["name"] for row in report["layers"][0]["kernels"]] == ["sm12x", "torch fine"]


def test_our_kernels_are_not_timed_if_their_numbers_are_wrong(bench, clock, tmp_path, monkeypatch):
    execute = moe_op.execute
    monkeypatch.setattr(moe_op, "execute", lambda *call: execute(*call) * 1.05)
    report = bench(small_model(tmp_path, "channel"), "--tokens", 1, status=1)
    assert "limit 0.02" in report["layers"][0]["kernels"][0]["problem"]
    assert clock.timed == []
    assert "sm12x was not timed" in text.render(report)


def test_without_fp8_in_cublas_the_floor_is_memorys(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(floor, "operations_per_second", lambda: 1 / 0)
    report = bench(small_model(tmp_path, "channel"), "--tokens", 1, "--routing", "skewed")
    assert report["peaks"]["operations_per_second"] is None
    assert [table["routing"] for table in report["layers"]] == ["skewed"]
    assert "cuBLAS has no FP8" in text.render(report)


def test_a_peer_that_runs_out_of_time_is_waited_for_once(bench, clock, tmp_path, monkeypatch):
    waits = []

    class Slow(InThisProcess):
        def call(self, function, *args, seconds=0):
            if function is not jobs.time_baseline:
                return super().call(function, *args)
            waits.append(args[0].op)
            return Failure("too slow", timed_out=True)

    monkeypatch.setattr(gpu_runner, "Worker", Slow)
    clock.engines.append(TorchEngine("slow"))
    report = bench(small_model(tmp_path), "--tokens", 1, "--routing", "uniform")
    assert [table["kernels"][1]["problem"] for table in report["layers"]] == ["too slow"] * 4
    assert waits == ["moe", "linear", "moe_block"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--tokens 0", "from 1 to 131072"),
        ("--tokens 131073", "from 1 to 131072"),
        ("--plot chart.txt", "does not end in .png"),
        ("--plot nowhere/chart.png", "cannot be written"),
        ("--routing zipf", "invalid choice"),
    ],
)
def test_bad_flags_are_refused_before_any_timing(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
    assert words in capsys.readouterr().err


@pytest.mark.exhaustive
def test_without_a_gpu_it_says_so_in_a_line():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "sm12x_plugin", "bench"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    message = "sm12x bench: it needs a GPU with FP8 to time kernels on: no NVIDIA GPU found\n"
    assert (result.returncode, result.stdout, result.stderr) == (1, "", message)
