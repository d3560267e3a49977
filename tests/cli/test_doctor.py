import json
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from sm12x_plugin.cli import main
from sm12x_plugin.core import json_file, tuning
from sm12x_plugin.core.layers import MoeSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.doctor import machine
from sm12x_plugin.engines.sglang import compat as sglang
from sm12x_plugin.engines.sglang import selection
from sm12x_plugin.engines.vllm import compat as vllm
from sm12x_plugin.policy.deployment import Software
from tests.formats import CHANGES, write_format
from tests.support.tunings import record

V3 = dict(hidden_size=7168, moe_intermediate_size=2048, intermediate_size=18432)


@pytest.fixture
def doctor(capsys, monkeypatch):
    """The JSON report, on a machine with nvcc and with these versions alone."""

    def report(*arguments, nvcc=(13, 0), **versions):
        software = Software({"triton": "3.8.0"} | versions, nvcc, ninja=True)
        monkeypatch.setattr(machine, "find_software", lambda: software)
        assert main(["doctor", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def traps(report, engine="vllm"):
    found = report["traps"] + report["engines"][engine]["traps"]
    return {trap["name"]: f"{trap['problem']} {trap['remedy']}" for trap in found}


def test_it_imports_no_engine_and_prints_every_part(tmp_path):
    script = (
        "import sys\nfrom sm12x_plugin.cli import main\nmain(sys.argv[1:])\n"
        "assert not {'torch', 'triton', 'vllm', 'sglang', 'flashinfer'} & set(sys.modules)"
    )
    model = write_format(tmp_path, "v4-flash")
    command = [sys.executable, "-c", script, "doctor", model, "--gpu", "12.0", "--tp", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for part in ("capability 12.0", "triton", "MXFP4; 32 experts", "without plugin", "To serve it"):
        assert part in result.stdout


def install_cards(monkeypatch, *capabilities):
    cards = [
        SimpleNamespace(name="A card", major=major, minor=minor, multi_processor_count=188)
        for major, minor in capabilities
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)


def test_it_says_which_layers_tuning_left_to_an_engine(
    doctor, cache, monkeypatch, tmp_path, capsys
):
    install_cards(monkeypatch, (12, 0))
    model, path = write_format(tmp_path, "block"), tuning.path_for((12, 0), 188, triton.__version__)
    experts = MoeSpec(32, 4, 1024, 256)
    tuning.save_plans(path, {"a shape": []})
    for layer in (experts, experts._replace(experts=33, top_k=5)):
        record(layer, sglang.ENGINE.baseline("triton", "triton"), path=path)
    record(experts, vllm.ENGINE.baseline("triton", "auto", release="0.1.0"), path=path)
    # With DeepGEMM, vLLM would requantize this checkpoint.
    assert doctor(model)["engines"]["vllm"]["layers"][0]["with_plugin"] == "sm12x"
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    assert [t["due"] for t in doctor(vllm="0.36.0")["tuning"][0]["timings"]] == [False, False, True]
    report = doctor(model)
    assert [(found["file"], found["shapes"]) for found in report["tuning"]] == [
        (str(path), ["a shape"])
    ]
    for engine in report["engines"].values():
        experts = engine["layers"][0]
        assert experts["with_plugin"] == experts["without_plugin"]
        assert "sm12x tune measured Theirs 1.25x as fast" in experts["why"]
    assert doctor(model, "--tp", 2)["engines"]["vllm"]["layers"][0]["with_plugin"] == "sm12x"
    assert doctor(model, "--gpu", "12.0")["tuning"] == []
    assert main(["doctor"]) == 0 and "Theirs was 1.25x as fast" in capsys.readouterr().out


def test_the_cards_at_hand(doctor, monkeypatch):
    install_cards(monkeypatch, (12, 0), (8, 6))
    report = doctor()
    assert [card["capability"] for card in report["cards"]] == ["12.0", "8.6"]
    assert list(traps(report)) == ["mixed-cards"]


def test_without_a_card_it_still_reads_the_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor", str(write_format(tmp_path, "block"))]) == 0
    printed = capsys.readouterr().out
    assert "--gpu 12.0" in printed and "FP8 block 128x128" in printed


@pytest.mark.parametrize(
    ("name", "flags", "versions", "trap", "words"),
    [
        ("block", "--gpu 12.0", {}, "ue8m0-requantization", "loses accuracy"),
        ("block-ue8m0", "--gpu 12.0", {}, None, None),
        ("block", "--gpu 12.0", dict(nvcc=None), None, None),
        ("channel", "--gpu 12.1", dict(triton="3.7.1"), "old-triton-on-sm121", "Triton 3.7.1"),
        ("channel", "--gpu 12.0", dict(triton="3.7.1"), None, None),
        ("block", "--gpu 8.9", {}, "marlin-on-sm89", "weight-only Marlin"),
        ("channel", "--gpu 12.0 --gpu sm_86", {}, "mixed-cards", "12.0, 8.6"),
        ("channel", "--gpu 12.0 --gpu 12.0", {}, None, None),
        ("v4-flash", "--gpu 12.0", dict(nvcc=(12, 8)), "indexer-needs-nvcc", "CUDA_HOME"),
        ("block-ue8m0", "--gpu 12.0 --tp 32", {}, "split-scale-block", "1 or 2 or 4 or 8 or 16"),
        ("block-ue8m0", "--gpu 12.0 --tp 16", {}, None, None),
        ("channel", "--gpu 12.0 --tp 3", {}, "uneven-shards", "--enable-expert-parallel"),
    ],
)
def test_a_trap_is_listed_only_where_it_applies(
    doctor, tmp_path, name, flags, versions, trap, words
):
    found = traps(doctor(write_format(tmp_path, name, **V3), *flags.split(), **versions))
    assert list(found) == ([trap] if trap else [])
    assert trap is None or words in found[trap]


@pytest.mark.parametrize(
    ("version", "dtype", "underflows"),
    [("0.18.0", "bfloat16", True), ("0.18.0", "float16", False), ("0.19.0", "bfloat16", False)],
)
def test_marlins_nvfp4_underflow(doctor, tmp_path, version, dtype, underflows):
    model = write_format(tmp_path, "modelopt-nvfp4", dtype=dtype)
    found = traps(doctor(model, "--gpu", "8.9", vllm=version))
    assert ("marlin-nvfp4-underflow" in found) is underflows and "unsupported-engine" in found


def test_an_allow_list_that_leaves_the_plugin_out(doctor, monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "other")
    assert list(traps(doctor("--gpu", "12.0"), "sglang")) == ["plugin-not-allowed"]


@pytest.mark.parametrize(("ranks", "needs_flag"), [(8, False), (32, True)])
def test_the_command_has_the_flag_that_the_model_needs(doctor, tmp_path, ranks, needs_flag):
    """Shards of 320 load on blocks of 64, and shards of 80 on none."""
    model = write_format(tmp_path, "block", moe_intermediate_size=2560, n_shared_experts=0)
    engines = doctor(model, "--gpu", "12.0", "--tp", ranks)["engines"]
    assert ("--enable-expert-parallel" in engines["vllm"]["command"]) is needs_flag
    assert engines["sglang"]["command"].endswith(f"--ep-size {ranks}") is needs_flag
    # The forecast is of that command.
    assert [engine["layers"][0]["with_plugin"] for engine in engines.values()] == ["sm12x"] * 2


def test_patterns_pick_the_layers_of_each_format(doctor, tmp_path):
    def config(pattern):
        groups = {}
        for name, target in (("compressed-block", "re:.*attn.*"), ("compressed-nvfp4", pattern)):
            whole = CHANGES[name]["quantization_config"]
            groups[name] = whole["config_groups"]["group_0"] | {"targets": [target]}
        return write_format(
            tmp_path, "block", quantization_config=whole | {"config_groups": groups}
        )

    report = doctor(config("re:.*mlp.*_proj$"), "--gpu", "12.0")
    assert report["model"]["moe"]["format"] == "NVFP4"
    rows = {row["layer"]: row["with_plugin"] for row in report["engines"]["vllm"]["layers"]}
    assert rows == {"moe": "FlashInfer", "dense": "sm12x", "dense, NVFP4": "FlashInfer"}
    for broken in ("re:(", "re:a{99999999999999999999}"):
        assert main(["doctor", str(config(broken)), "--gpu", "12.0"]) == 1


def test_the_command_is_quoted(doctor, tmp_path):
    model = write_format(tmp_path / "it's $(odd); a folder", "block")
    for engine in doctor(model / "config.json", "--gpu", "12.0")["engines"].values():
        assert str(model) in shlex.split(engine["command"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
def test_a_config_saved_on_windows_reads_the_same(doctor, tmp_path, encoding):
    config = write_format(tmp_path, "v4-flash") / "config.json"
    before = doctor(config, "--gpu", "12.0")
    config.write_text(
        json.dumps(json.loads(config.read_text()), indent=2), encoding, newline="\r\n"
    )
    assert doctor(config, "--gpu", "12.0") == before


def test_a_name_on_the_hub(tmp_path):
    """From the Hub client's own cache, offline."""
    repository, commit = tmp_path / "models--someone--block", "0" * 40
    write_format(repository, "block").rename(repository / commit)
    (repository / "snapshots").mkdir()
    (repository / commit).rename(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    def run(name):
        command = [sys.executable, "-m", "sm12x_plugin", "doctor", name, "--gpu", "12.0"]
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    found, missing = run("someone/block"), run("someone/else")
    assert "FP8 block 128x128" in found.stdout and " someone/block --plugin" in found.stdout
    assert missing.returncode == 1 and missing.stderr.count("\n") == 1
    assert "not a file or folder here" in missing.stderr


def too_large(path):
    with path.open("wb") as file:
        file.truncate(json_file.MAX_BYTES + 1)


def with_fields(**fields):
    config = dict(model_type="m", hidden_size=8, num_experts=4, num_experts_per_tok=2)
    return lambda path: path.write_text(json.dumps(config | {"intermediate_size": 8} | fields))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: None, "no such file"),
        (os.mkfifo, "not a regular file"),
        (too_large, "limit of 16 MiB"),
        (Path.touch, "not valid JSON"),
        (lambda path: path.write_bytes(b'{"a":\n\xff}'), "not valid JSON"),
        (lambda path: path.write_text("[" * 200_000), "not valid JSON"),
        (lambda path: path.write_text("[]"), "not a JSON object"),
        (lambda path: path.write_text("{}"), "no model config"),
        (with_fields(num_experts="4\n"), "'num_experts' is '4\\n'; expected a whole number"),
        (with_fields(hidden_size=10**40), "'hidden_size'"),
        (with_fields(num_experts_per_tok=None), "lacks"),
        (with_fields(architectures=["\x1b[2J"]), "'architectures'"),
        (with_fields(text_config=[1]), "expected an object"),
        (with_fields(quantization_config={"quant_method": 8}), "'quant_method' is 8"),
        (
            with_fields(quantization_config={"quant_method": "fp8", "weight_block_size": [0, 1]}),
            "two block sizes",
        ),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, capsys, spoil, words):
    spoil(tmp_path / "config.json")
    assert main(["doctor", str(tmp_path), "--gpu", "12.0"]) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1
    assert words in printed.err and "config.json" in printed.err


@pytest.mark.parametrize("flags", ["--tp 0", "--tp two", "--tp 99999", "--gpu 12", "--gpu 5090"])
def test_a_bad_flag_is_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *flags.split()])
    assert " is not a " in capsys.readouterr().err


def test_an_sglang_without_the_wo_a_helper_is_supported_but_keeps_wo_a_off_our_kernel(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "0.5.21")
    assert selection.WO_A.why_off() is None
    assert not selection.serves_wo_a((12, 0), Options(force=False))


@pytest.mark.parametrize(
    ("name", "changes", "ranks", "why"),
    [
        ("mxfp8", {}, 2, "the plugin takes MXFP8"),
        ("compressed-mxfp4", {"moe_intermediate_size": 2304}, 8, "takes MXFP4|by a path"),
        ("mxfp8", {"moe_intermediate_size": 2304}, 16, "is 144, which splits a group of 32"),
        ("compressed-mxfp4", {"model_type": "gpt_oss"}, 1, "biases"),
    ],
)
def test_mx_experts(name, changes, ranks, why, tmp_path, capsys):
    folder = write_format(tmp_path, name, **changes)
    assert main(["doctor", str(folder), "--gpu", "12.0", "--tp", str(ranks), "--json"]) == 0
    engines = json.loads(capsys.readouterr().out)["engines"].values()
    assert engines and all(re.search(why, engine["layers"][0]["why"]) for engine in engines)
