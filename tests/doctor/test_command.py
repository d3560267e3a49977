"""A user's whole serve command, after `--`."""

import contextlib
import shlex
import subprocess

import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.commands import serve
from tests.formats import write_format

VLLM = "vllm serve deepseek-v4-flash --plugin sm12x"
SGLANG = "sglang serve --model-path deepseek-v4-flash --plugin sm12x"
SECRETS = "HF_TOKEN=hunter0 ANY_NAME=hunter1", "--api-k hunter2 hunter3 --hf-token=hunter4"


def test_it_is_read_as_a_shell_reads_it():
    text = "env 'NCCL_A=b c' /opt/bin/vllm serve M \\\n  --root-path 'a $(b)' \\\r\n  -tp 2"
    read = serve.read([text])
    assert read.variables == (("NCCL_A", "b c"),)
    assert read.arguments == ("M", "--root-path", "a $(b)", "-tp", "2")
    assert serve.read(read.lines()) == read


@pytest.mark.parametrize(
    "flag",
    [
        "--max-model-len 9",
        "--max_model_len=9",
        "--max-model 9",
        "--max-model-len 8 --max-model-len=9",
    ],
)
def test_a_flag_is_replaced_however_it_is_spelt(flag):
    read = serve.read([f"vllm serve {flag} M --max-num-seqs 9"]).setting("--max-model-len", "auto")
    assert read.lines() == ["vllm serve M --max-num-seqs 9 --max-model-len auto"]


def test_a_presets_name_is_a_model_only_in_a_models_place(doctor, tmp_path):
    words = "vllm", "serve", write_format(tmp_path, "block"), "--served-model-name", "deepseek-v3"
    assert doctor("--gpu", "12.0", "--", *words)["model"]["name"] == str(words[2])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- docker run image", "neither vllm serve nor sglang serve"),
        (f"--tp 2 -- {VLLM}", "takes the place of"),
    ],
)
def test_a_bad_one_is_refused(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--gpu", "12.0", *words.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("form", [(), ("--json",), ("--verbose",)])
@pytest.mark.parametrize(
    "serve", [f"{VLLM} -tp 2", f"{SGLANG} --tp 2", "vllm serve", "python a.py"]
)
def test_no_secret_is_printed(serve, form, capsys):
    words = shlex.split(f"{SECRETS[0]} {serve} {SECRETS[1]}")
    for given in (words, [shlex.join(words)]):
        with contextlib.suppress(SystemExit):
            main(["doctor", "--gpu", "12.0", *form, "--", *given])
        printed = "".join(capsys.readouterr())
        assert printed and "hunter" not in printed


def test_the_printed_command_gets_its_secrets_from_the_shell():
    (line,) = serve.read([f"{SECRETS[0]} {VLLM} -tp 2 {SECRETS[1]}"]).lines()
    variables = dict(HF_TOKEN="a b", ANY_NAME="c", API_KEY="$d", API_KEY_2="e")
    ran = subprocess.check_output(
        ["/bin/sh", "-c", f"printf '%s\\n' {line}"], env=variables, text=True
    )
    assert {"HF_TOKEN=a b", "ANY_NAME=c", "$d", "e", "--hf-token=a b"} <= set(ran.splitlines())
