"""The names that the docs show, on which users' programs rely.

The functions' signatures are in test_package.py, and the engines' flags in each one's test_flag.py.
"""

import json
import shutil
import subprocess
import sys
from importlib import metadata, resources
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

import sm12x_plugin
from sm12x_plugin.cli import main
from tests.doctor.conftest import no_engine  # noqa: F401
from tests.formats import write_format
from tests.layers import DEVICE
from tests.measuring import TorchEngine, fake_card, small_model
from tests.support.tiers import tiered

TUNING_FILE_1 = Path(__file__).parent / "common" / "tuning-v1.json"


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def an_rtx_pro_6000(monkeypatch):
    card = SimpleNamespace(
        name="A card", major=12, minor=0, multi_processor_count=188, total_memory=96 * 2**30
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)


def store_tuning_file_1(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return shutil.copy(TUNING_FILE_1, folder / f"sm120-188sm-triton{triton.__version__}.json")


def test_the_package_and_its_entry_points():
    package = metadata.distribution("sm12x-plugin")
    assert {(point.group, point.name, point.value) for point in package.entry_points} >= {
        ("console_scripts", "sm12x", "sm12x_plugin.cli:main"),
        ("vllm.general_plugins", "sm12x", "sm12x_plugin.engines.vllm:register"),
        ("sglang.srt.plugins", "sm12x", "sm12x_plugin.engines.sglang:register"),
    }
    assert all(callable(point.load()) for point in package.entry_points)
    assert set(package.metadata.get_all("Provides-Extra")) >= {"vllm", "sglang", "plot", "test"}
    assert set(sm12x_plugin.__all__) >= {"__version__", "fused_moe", "fp8_linear"}
    assert resources.files(sm12x_plugin).joinpath("py.typed").is_file()


def test_the_module_runs_as_the_command():
    command = [sys.executable, "-m", "sm12x_plugin", "--version"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == f"sm12x {sm12x_plugin.__version__}\n"


def test_bytes_in_blocks_of_1x32_are_mxfp4():
    def full(value, *size, dtype=torch.uint8):
        return torch.full(size, value, dtype=dtype, device=DEVICE)

    # Code 2 is 1.0. With scales of 1 / 32 and 1, gate and up are 2, and h is about 3.5.
    out = sm12x_plugin.fused_moe(
        full(2, 1, 32, dtype=torch.bfloat16),
        full(0x22, 1, 64, 16),
        full(0x22, 1, 32, 16),
        full(1, 1, 1, dtype=torch.float32),
        full(0, 1, 1, dtype=torch.int32),
        w13_scale=full(122, 1, 64, 1),
        w2_scale=full(127, 1, 32, 1),
        block_shape=(1, 32),
    )
    assert out.tolist() == [[3.5 * 32] * 32]


def test_bad_arguments_raise_type_and_value_errors():
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=DEVICE)
    weight, scale = x.expand(128, 128).to(torch.float8_e4m3fn), x[:, :1].float()
    assert sm12x_plugin.fp8_linear(x, weight, scale).tolist() == [[128] * 128]
    with pytest.raises(TypeError):
        sm12x_plugin.fp8_linear(x.double(), weight, scale)
    with pytest.raises(ValueError):
        sm12x_plugin.fp8_linear(x[:, :64], weight, scale)
    with pytest.raises(TypeError):
        sm12x_plugin.fused_moe(x, weight, weight, None, None, w13_scale=scale, w2_scale=scale)
    with pytest.raises(ValueError):
        sm12x_plugin.fused_moe(x, weight, weight, x, x, w13_scale=scale, w2_scale=scale)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("check", ""),
        ("doctor", "MODEL --tp --gpu --json"),
        ("tune", "MODEL --tp deepseek-v3 deepseek-v4-flash"),
        ("bench", "MODEL --tp --tokens --routing --peers --json --plot deepseek-v3 suite"),
    ],
)
def test_each_command_keeps_its_arguments(command, arguments, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    words = capsys.readouterr().out.translate(str.maketrans("[],", "   ")).split()
    assert {command, *arguments.split()} <= set(words)


@pytest.mark.parametrize("command", ["doctor", "bench", "tune"])
def test_a_bad_model_exits_1_and_a_bad_flag_2(command, tmp_path):
    assert main([command, str(tmp_path)]) == 1
    with pytest.raises(SystemExit, match="2"):
        main([command, str(tmp_path), "--tp", "0"])


@pytest.mark.parametrize("command", tiered(["bench", "tune"], always=["bench"]))
def test_an_interrupt_exits_130(command, cache, monkeypatch, tmp_path):
    def interrupt(plan):
        raise KeyboardInterrupt

    fake_card(monkeypatch).cost = interrupt
    few_tokens = ["--tokens", "1"] if command == "bench" else []
    assert main([command, small_model(tmp_path, "channel"), *few_tokens]) == 130


def test_doctors_json_has_the_keys_that_the_docs_show(report):
    found = report("doctor", "deepseek-v4-flash", "--gpu", "12.0")
    assert found.keys() >= {"cards", "versions", "model", "tuning", "traps"}
    for engine in found["engines"].values():
        assert engine.keys() >= {"verdict", "command", "commands", "memory", "layers", "settings"}
        assert engine.keys() >= {"features", "hooks"}
        assert engine["traps"][0].keys() == {"name", "problem", "remedy", "severity"}


def test_benchs_json_has_the_keys_that_the_docs_show(report, cache, monkeypatch, tmp_path):
    fake_card(monkeypatch).engines.append(TorchEngine("fine"))
    found = report("bench", small_model(tmp_path, "channel"), "--tokens", 1, "--routing", "uniform")
    assert found.keys() >= {"card", "versions", "peaks", "model", "tensor_parallel_size", "tokens"}
    (layer,), (speedup,) = found["layers"], found["speedups"]
    assert layer.keys() == {"op", "role", "shape", "format", "routing", "tuned", "floor", "kernels"}
    assert layer["kernels"][0].keys() == {
        "name",
        "problem",
        "kernel",
        "worst_error",
        "microseconds",
    }
    assert speedup.keys() >= {"speedup", "against", "layers"}
    assert (found["schema_version"], found["left_out"][-1]) == (1, "SGLang is not installed")


@pytest.mark.parametrize(
    ("model", "spelling"),
    [
        ("block", "FP8 block 128x128, float32 scales"),
        ("block-ue8m0", "FP8 block 128x128, UE8M0 scales"),
        ("channel", "FP8 per channel"),
        ("tensor", "FP8 per tensor, dynamic"),
        ("static", "FP8 per tensor, static"),
        ("mxfp8", "MXFP8"),
        ("compressed-mxfp4", "MXFP4"),
        ("modelopt-nvfp4", "NVFP4"),
        ("compressed-nvfp4-weights", "NVFP4, weight-only"),
    ],
)
def test_each_format_keeps_its_name(model, spelling, report, tmp_path):
    found = report("doctor", write_format(tmp_path, model), "--gpu", "sm_120")
    assert found["model"]["moe"]["format"] == spelling


@pytest.mark.parametrize(
    ("variable", "below"), [("SM12X_CACHE_DIR", ""), ("XDG_CACHE_HOME", "sm12x-plugin")]
)
def test_tuning_file_1_is_found_and_read_whole(
    variable, below, report, an_rtx_pro_6000, monkeypatch, tmp_path
):
    monkeypatch.delenv("SM12X_CACHE_DIR")
    monkeypatch.setenv(variable, str(tmp_path))
    path, stored = store_tuning_file_1(tmp_path / below), json.loads(TUNING_FILE_1.read_text())
    (found,) = report("doctor")["tuning"]
    assert (found["file"], found["shapes"]) == (str(path), list(stored["plans"]))
    timings = [{key: each[key] for key in ("kernel", "speedup")} for each in found["timings"]]
    assert timings == list(stored["faster_peers"].values())
