"""Doctor takes what people type, and files as they save them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.core import json_file
from sm12x_plugin.policy.memory import GIB
from tests.doctor.conftest import traps
from tests.formats import write_format
from tests.support import real_sizes


@pytest.mark.parametrize(
    ("text", "capability", "gibibytes", "count"),
    [
        *((text, "12.0", 95, 1) for text in ("12.0", "120", "SM120", "sm_120a", "RTX PRO 6000")),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "12.0", 95, 1),
        ("4x rtx-pro-6000", "12.0", 95, 4),
        ("NVIDIA GeForce RTX 5090", "12.0", 31, 1),
        ("2 Sparks", "12.1", 120, 2),
        ("GB10", "12.1", 120, 1),
        ("sm_89", "8.9", 0, 1),
    ],
)
def test_the_names_of_cards(doctor, text, capability, gibibytes, count):
    cards = doctor("--gpu", text)["cards"]
    found = [(card["capability"], round((card["memory_bytes"] or 0) / GIB)) for card in cards]
    assert found == [(capability, gibibytes)] * count


@pytest.mark.parametrize("flag", ["--tp", "-tp", "--tp-size", "--tensor-parallel-size"])
def test_a_preset_and_each_engines_spelling_of_the_ranks(doctor, flag):
    model = doctor("deepseek-v4-flash", "--gpu", "12.0", flag, 4)["model"]
    assert (model["name"], model["tensor_parallel_size"]) == ("deepseek-ai/DeepSeek-V4-Flash", 4)


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("https://huggingface.co/someone/block", None),
        ("hf.co/someone/block/tree/main", None),
        ("https://huggingface.co/someone/block/blob/v2/config.json?download=true", "v2"),
    ],
)
def test_an_address_on_the_hub(doctor, tmp_path, monkeypatch, address, revision):
    def download(name, file, revision):
        asked.add((name, revision))
        return write_format(tmp_path, "block") / file

    asked = set()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert doctor(address, "--gpu", "12.0")["model"]["name"] == "someone/block"
    assert asked == {("someone/block", revision)}


def test_a_gated_or_misspelt_name(monkeypatch, capsys):
    def download(name, file, revision):
        raise huggingface_hub.errors.RepositoryNotFoundError("401", response=Mock(headers={}))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert main(["doctor", "someone/gated", "--gpu", "12.0"]) == 1
    assert "check the name or, if the model is gated" in capsys.readouterr().err


def test_a_format_in_a_file_that_could_not_be_fetched(doctor, tmp_path, monkeypatch):
    def download(name, file, revision):
        if file != "config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return write_format(tmp_path, "unquantized") / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    report = doctor("someone/nvfp4", "--gpu", "12.0")
    assert "could not be fetched" in report["model"]["moe"]["format"]
    assert "file-not-fetched" in traps(report) and report["engines"]["vllm"]["memory"] is None


def test_an_ignore_list_of_three_megabytes(doctor, tmp_path):
    folder = real_sizes.write_model(tmp_path, "v3.2-nvfp4")
    before, file = doctor(folder, "--gpu", "12.0"), folder / "hf_quant_config.json"
    config = json.loads(file.read_text())
    config["quantization"]["exclude_modules"] += [
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj{end}"
        for layer in range(100, 145)
        for expert in range(256)
        for name in ("gate", "up", "down")
        for end in ("", "*")
    ]
    file.write_text(json.dumps(config))
    start = time.process_time()
    assert doctor(folder, "--gpu", "12.0") == before
    assert file.stat().st_size > 3e6 and time.process_time() - start < 2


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
        command = [sys.executable, "-m", "sm12x_plugin", "doctor", name]
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(tmp_path),
        }
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    found, missing = run("someone/block"), run("someone/else")
    assert "FP8 block 128x128" in found.stdout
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


@pytest.mark.parametrize(
    "flags", ["--tp 0", "--tp two", "--tp 99999", "--gpu 12", "--gpu sm_12", "--gpu 6000"]
)
def test_a_bad_flag_is_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *flags.split()])
    assert " is not a " in capsys.readouterr().err


def test_an_interrupt_and_a_closed_pipe_leave_no_traceback(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sm12x_plugin", "doctor", "--gpu", "12.0", "--json"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")
    monkeypatch.setattr("sm12x_plugin.doctor.report.build", Mock(side_effect=KeyboardInterrupt))
    assert main(["doctor", "--gpu", "12.0"]) == 130
