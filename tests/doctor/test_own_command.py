"""A user's whole serve command, after `--`."""

import contextlib
import os
import shlex
import subprocess

import pytest

from sm12x_plugin.cli import main
from tests.doctor.conftest import traps

VLLM = "vllm serve deepseek-v4-flash --plugin sm12x"
SGLANG = "sglang serve --model-path deepseek-v4-flash --plugin sm12x"
V3 = "vllm serve deepseek-v3 -tp 8"


@pytest.fixture
def ask(doctor):
    """The one engine's report, and the traps that stand in the way."""

    def report(command, card="12.0"):
        found = doctor("--gpu", card, "--", *shlex.split(command))
        ((name, engine),) = found["engines"].items()
        obstacles = traps(found, name, "fatal", "change")
        doctor("--strict", "--gpu", card, "--", command, status=int(bool(obstacles)))
        return engine, obstacles

    return report


@pytest.mark.parametrize(
    "command",
    [
        f"{VLLM} -tp 2",
        f"{VLLM} --tensor_parallel_size=2 --max-model-len 32K",
        f"{VLLM} -tp 8 -tp 2",
        f"/opt/venv/bin/{VLLM} -pp 2",
        "python3 -m vllm.entrypoints.openai.api_server --model deepseek-v4-flash -tp 2",
        f"{SGLANG} --tp 2",
        "SM12X_PLUGIN=1 python -m sglang.launch_server --model deepseek-v4-flash --tp-size 2",
    ],
)
def test_the_ways_to_write_one(ask, command):
    engine, _ = ask(command)
    assert engine["verdict"] == "starts"
    assert 72 < engine["memory"]["weight_bytes"] / 2**30 < 74


def test_the_other_words_are_kept_and_extras_only_advised(ask):
    engine, _ = ask(
        f"env SM12X_PREFER=moe 'NCCL_A=b c' {VLLM} -tp 2 --root-path 'a $(b)' --port=80"
    )
    words = shlex.split(engine["command"])
    assert words[:3] == ["env", "SM12X_PREFER=moe", "NCCL_A=b c"]
    assert words[-3:] == ["--root-path", "a $(b)", "--port=80"]
    assert engine["layers"][0]["with_plugin"] == "sm12x" and "SM12X_PREFER" not in os.environ
    advice = [trap["remedy"] for trap in engine["traps"] if trap["name"] == "missing-flag"]
    assert len(advice) == 3 and "--speculative-config" in advice[0]


@pytest.mark.parametrize(
    ("command", "card", "trap", "mended"),
    [
        (
            f"{V3} --plugin sm12x --max-model-len 160K --gpu-memory-utilization 0.92",
            "12.0",
            "context-too-long",
            "--max-model-len ",
        ),
        (V3, "12.0", "plugin-not-enabled", "--plugin sm12x"),
        (f"{VLLM} -tp 2 --gpu-memory-utilization 0.5", "12.0", "low-memory-fraction", "-size 2"),
        (f"{SGLANG} --tp 2 --mem-fraction-static 0.5", "12.0", "low-memory-fraction", "c 0.89"),
        (f"{VLLM} -tp 2 --nnodes 2", "Spark", "unified-memory", "utilization 0.85"),
        (f"{VLLM} -tp 2 --gpu-memory-utilization 0.8", "Spark", "too-few-cards", "--nnodes 2"),
    ],
)
def test_doctors_changes_make_a_command_that_starts(ask, command, card, trap, mended):
    engine, obstacles = ask(command, card)
    assert engine["verdict"] == "starts with changes" and list(obstacles) == [trap]
    assert mended in engine["command"]
    again = engine["command"].replace("deepseek-ai/", "")
    assert ask(again, card)[0]["verdict"] == "starts"


def test_a_flag_that_doctor_does_not_follow_is_named(ask):
    engine, obstacles = ask(f"{VLLM} --cpu-offload-gb 100")
    assert engine["memory"] is None and not obstacles
    assert any("--cpu-offload-gb" in trap["problem"] for trap in engine["traps"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- docker run image", "neither vllm serve nor sglang serve"),
        ("-- vllm serve -tp 2", "names no model"),
        (f"-- {VLLM} -tp two", "not a number"),
        (f"-- {VLLM} --gpu-memory-utilization 90", "not a fraction"),
        (f"-- {SGLANG} --tp 4 --ep 3", "do not divide"),
        (f"--tp 2 -- {VLLM}", "takes the place of"),
    ],
)
def test_a_bad_one_is_refused(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--gpu", "12.0", *words.split()])
    assert message in capsys.readouterr().err


SECRETS = "HF_TOKEN=hunter0 ANY_NAME=hunter1", "--api-k hunter2 hunter3 --hf-token=hunter4"


@pytest.mark.parametrize("form", [(), ("--json",), ("--verbose",)])
@pytest.mark.parametrize(
    "command",
    [f"{VLLM} -tp 2", f"{SGLANG} --tp 2", f"{VLLM} -tp hunter2", "vllm serve", "python nothing.py"],
)
def test_no_secret_is_printed(command, form, capsys):
    words = shlex.split(f"{SECRETS[0]} {command} {SECRETS[1]}")
    for serve in (words, [shlex.join(words)]):
        with contextlib.suppress(SystemExit):
            main(["doctor", "--gpu", "12.0", *form, "--", *serve])
        printed = "".join(capsys.readouterr())
        assert printed and "hunter" not in printed


def test_the_printed_command_gets_its_secrets_from_the_shell(doctor):
    words = shlex.split(f"{SECRETS[0]} {VLLM} -tp 2 {SECRETS[1]}")
    command = doctor("--gpu", "12.0", "--", *words)["engines"]["vllm"]["command"]
    variables = dict(HF_TOKEN="a b", ANY_NAME="c", API_KEY="$d", API_KEY_2="e")
    script = f"printf '%s\\n' {command}"
    ran = subprocess.check_output(["/bin/sh", "-c", script], env=variables, text=True)
    assert {"HF_TOKEN=a b", "ANY_NAME=c", "$d", "e", "--hf-token=a b"} <= set(ran.splitlines())
