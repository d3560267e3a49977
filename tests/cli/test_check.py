import os
import subprocess
import sys

import torch

from sm12x_plugin.bench.card import why_not_the_gpu
from sm12x_plugin.cli import main
from sm12x_plugin.moe import op as moe_op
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
    formats = ["block", "block-ue8m0", "channel", "mxfp4", "mxfp8", "static", "tensor"]
    assert passed[:8] == [*formats, "linear"]
    assert passed[-1] == "linear-grouped"


def test_check_uses_a_gpu_only_if_it_has_fp8(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    for capability, reason in [((8, 0), "A100 has no FP8"), ((8, 9), None), ((12, 0), None)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda found=capability: found)
        assert why_not_the_gpu() == reason


def test_check_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(moe_op, "execute", lambda layer, batch, out, *_: out.zero_())
    assert main(["check"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("MISMATCH") == 7
    assert "channel decode-early: error 1, limit 0.02" in printed
