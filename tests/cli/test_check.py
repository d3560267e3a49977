import os
import subprocess
import sys

from sm12x_plugin.cli import main
from sm12x_plugin.moe import selfcheck
from tests.conftest import ON_GPU


def test_check_passes_and_says_where_it_ran():
    environment = dict(os.environ)
    if not ON_GPU:
        del environment["TRITON_INTERPRET"]
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "sm12x_plugin", "check"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("interpreter" in result.stdout) != ON_GPU
    passed = [line.split()[0] for line in result.stdout.splitlines() if line.endswith(" ok")]
    assert passed == ["block", "block-ue8m0", "channel", "static", "tensor"]


def test_check_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "execute", lambda layer, batch, out, plan: out.zero_())
    assert main(["check"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("MISMATCH") == 5
    assert "channel decode: error 1, limit 0.02" in printed
