import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sm12x_plugin.autotune import card
from sm12x_plugin.autotune.card import why_not_the_gpu
from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.bench import check
from sm12x_plugin.cli import main
from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.ops.mhc.spec import MhcSpec
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.op import MoeOp
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.conftest import ON_GPU
from tests.layers import DEVICE
from tests.measuring import InThisProcess, small_model
from tests.support.real_sizes import CONFIGS
from tests.support.tunings import path_here


@pytest.mark.exhaustive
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
    formats = "block", "channel", "tensor", "static", "mxfp4", "mxfp8", "nvfp4"
    experts = *formats, "block-ue8m0", "mxfp4-weights", "fp16", "clamp", "expert-map"
    kinds = *["narrow"] * ON_GPU, "grouped", "fp16", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8"
    dense = "linear", *(f"linear-{kind}" for kind in (*kinds, "nvfp4"))
    blocks = "moe-block", "moe-block-hash", "moe-block-groups"
    attention = AttentionSpec.examples(full_size=ON_GPU)
    assert passed == [*experts, *dense, "mhc", "mhc-delayed", *blocks, *attention]


def test_check_uses_a_gpu_only_if_it_has_fp8(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    for capability, reason in [((8, 0), "A100 has no FP8"), ((8, 9), None), ((12, 0), None)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda found=capability: found)
        assert why_not_the_gpu() == reason


@pytest.fixture
def in_this_process(monkeypatch, cache):
    """On two small layers, with faults recorded as a GPU's are."""
    cases = {name: check.usual_cases(False)[name] for name in ("clamp", "linear")}
    monkeypatch.setattr(check, "usual_cases", lambda _: cases)
    monkeypatch.setattr(check, "_machine", lambda _: ("a card", path_here()))
    monkeypatch.setattr(check, "Worker", InThisProcess)
    monkeypatch.setattr(check, "_probes", {})
    return cases


def test_check_fails_if_the_clamp_is_ignored(in_this_process, monkeypatch, capsys):
    execute = moe_op.execute
    monkeypatch.setattr(
        moe_op,
        "execute",
        lambda layer, *rest: execute(replace(layer, activation=Activation()), *rest),
    )
    assert main(["check"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"clamp .*FAILED\nlinear .*ok", printed)
    assert re.search(r"clamp decode-early.*: error .*, limit 0.02. .*SM12X_OPS=linear", printed)


@pytest.mark.exhaustive
def test_a_server_avoids_what_crashed_until_a_check_passes(in_this_process, cache, capsys):
    def crashing(layer, batch, out, plan):
        if str(plan).startswith("prefill-16"):
            raise TimeoutError("it did not finish in 60 s")
        return execute(layer, batch, out, plan)

    def a_server_runs():
        cache()
        # Another layer than the one that was checked.
        return " ".join(map(str, self_check(MoeOp.of(MoeSpec(4, 2, 128, 32)), DEVICE).passed))

    execute = moe_op.execute
    with mock.patch.object(moe_op, "execute", crashing):
        assert main(["check"]) == 1
    assert "did not finish in 60 s. Servers now avoid it" in capsys.readouterr().out
    assert "prefill-16" not in a_server_runs() and "prefill-64" in a_server_runs()
    assert main(["check"]) == 0 and "prefill-16" in a_server_runs()


def test_a_full_card_is_no_fault_of_a_variants(in_this_process, monkeypatch, capsys):
    monkeypatch.setattr(
        moe_op, "execute", mock.Mock(side_effect=torch.OutOfMemoryError("out of memory"))
    )
    assert main(["check"]) == 1 and "was not checked" in capsys.readouterr().out
    assert not path_here().exists()


def test_check_takes_a_models_own_layers(in_this_process, monkeypatch, tmp_path, capsys):
    model = small_model(tmp_path, swiglu_limit=10, dtype="float16", torch_dtype="float16")
    monkeypatch.setattr(card, "why_not_the_gpu", lambda: "no NVIDIA GPU found")
    assert main(["check", model]) == 1 and "without a GPU" in capsys.readouterr().err
    assert main(["check", "--tp", "2"]) == 2
    monkeypatch.setattr(card, "why_not_the_gpu", lambda: None)
    monkeypatch.setattr(check, "run", lambda cases, _: checked.extend(cases.values()) or True)
    checked = []
    assert main(["check", model]) == 0
    experts = MoeSpec(8, 2, 256, 64, FP8_BLOCKS[64, 64], activation=Activation(limit=10))
    assert checked[0] == check.Case(experts, "float16") and checked[-1].spec.op == "linear"
    for name, last in (("v4-flash", MhcSpec(4096)), ("v4.1-flash", MhcSpec(5120, delayed=True))):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
        assert main(["check", str(tmp_path)]) == 0 and check.Case(last) in checked
        rest = [case.spec.op for case in checked[checked.index(check.Case(last)) + 1 :]]
        assert rest == ["moe_block", *["attention"] * 3]
