"""A real `vllm serve`, whose workers need no card: its metrics, compare and prepare."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sm12x_plugin import __version__
from sm12x_plugin.bench import client, server
from sm12x_plugin.bench.client import ServerError
from sm12x_plugin.cli import main
from sm12x_plugin.commands import serve
from tests.formats import write_format

pytestmark = pytest.mark.newest


@pytest.fixture
def command(child_environment, monkeypatch, tmp_path):
    model = write_format(tmp_path, "block")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
    monkeypatch.setenv("PYTHONPATH", child_environment["PYTHONPATH"])
    monkeypatch.setenv("PROBE_FOLDER", str(tmp_path))
    monkeypatch.setenv("FAKE_CARDS", "12.0,12.0")
    monkeypatch.setenv("SM12X_DISABLE", "link-check")
    monkeypatch.setattr(server, "_SECONDS_TO_START", 300)
    monkeypatch.setattr(client, "_SECONDS_TO_ANSWER", 30)
    monkeypatch.chdir(tmp_path)
    flags = "--max-model-len 1024 --worker-cls tests.engines.vllm.cpu_worker.CpuWorker"
    flags += " --no-async-scheduling"
    program = Path(sys.executable).with_name("vllm")
    return f"{shlex.join([str(program), 'serve', str(model)])} {flags}"


def test_its_metrics_show_the_plugin_and_compare_times_it(command, capsys, monkeypatch, tmp_path):
    drafts = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'"""
    command = f"SM12X_REQUIRE=1 {command} --plugin sm12x -tp 2 --api-key hunter1 {drafts}"
    monkeypatch.setenv("CANDIDATE_API_KEY", "hunter1")
    with server.running(serve.read([command]), tmp_path / "log") as running:
        metrics = re.findall(r"(?m)^sm12x_.*", running.text("/metrics"))
        sides = ["--baseline", running.url, "--candidate", running.url]
        assert main(["compare", *sides, "--json", "--loads", "2:64:61", "1:600:1"]) == 1
    for rank in (0, 1):
        layer = 'layer="mhc H=64 in unquantized"'
        assert {line for line in metrics if f'rank="{rank}"' in line} == {
            f'sm12x_info{{rank="{rank}",version="{__version__}"}} 1.0',
            f'sm12x_kernel{{kernel="sm12x",{layer},rank="{rank}",tokens="1 to 128"}} 1.0',
            f'sm12x_kernel{{kernel="TileLang",{layer},rank="{rank}",tokens="129 or more"}} 1.0',
            f'sm12x_declined_layers{{rank="{rank}"}} 1.0',
            f'sm12x_failed_checks{{rank="{rank}"}} 0.0',
        }
    report = json.loads(capsys.readouterr().out)
    assert "Put it in BASELINE_API_KEY" in report["stock"]["problem"]
    found = report["plugin"]
    assert found["problem"] is None and found["log"] == metrics
    decode, prefill = found["loads"].values()
    assert decode["tokens_a_step"] == 3 and prefill["tokens_a_step"] is None
    assert len(found["scores"]) > 500 and set(found["scores"]) == {-2.0}


@pytest.mark.exhaustive
def test_prepare_takes_it_through_a_start(command, capsys):
    assert main(["prepare", "--", command]) == 0
    assert "mHC (H=64) runs on the plugin's kernels" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_start_that_requires_the_plugins_kernels_fails_without_them(command, tmp_path):
    command = serve.read([f"SM12X_REQUIRE=1 SM12X_OPS=moe {command} --plugin sm12x"])
    with (
        pytest.raises(ServerError, match="did not start"),
        server.running(command, tmp_path / "log"),
    ):
        pass
    assert "no layer runs on the plugin's kernels: SM12X_OPS" in (tmp_path / "log").read_text()
