"""`sm12x prepare` on a stand-in engine. tests/engines has the real loaders and vLLM's server."""

import shlex
from pathlib import Path

import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.engines.enable import RANDOM_WEIGHTS

ACTED = f"sm12x: {RANDOM_WEIGHTS}"


def test_the_users_command_starts_once_and_leaves_nothing(serve_command, capsys, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOGS", ACTED)
    assert main(["prepare", "--", *shlex.split(serve_command), "--api-key", "hunter1"]) == 0
    printed = capsys.readouterr().out
    assert "| mhc H=4096 |" in printed and "The caches are ready" in printed
    assert not list(Path().glob("sm12x-prepare-*"))


@pytest.mark.parametrize(
    ("logs", "words"),
    [
        ("", "the plugin did not act"),
        (f"{ACTED}\nsm12x: mHC was not raced against TileLang: it is busy", "it is busy"),
    ],
)
def test_caches_that_are_not_whole_fail_it(logs, words, serve_command, capsys, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOGS", logs)
    flags = "--load-format runai_streamer --model-loader-extra-config '{}' --hf-token hunter1"
    assert main(["prepare", "--", f"{serve_command} {flags}"]) == 1
    (log,) = map(Path.read_text, Path().glob("sm12x-prepare-*/server.log"))
    assert "('--hf-token', '$HF_TOKEN', '--load-format', 'dummy', '--host', '127.0.0.1'" in log
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "words"),
    [([], "neither vllm serve"), (["--", "vllm serve M --nnodes 2"], "prepares one machine")],
)
def test_a_command_that_it_cannot_run_is_refused(command, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["prepare", *command])
    assert words in capsys.readouterr().err
