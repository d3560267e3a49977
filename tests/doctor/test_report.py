import subprocess
import sys

import torch
import triton

from sm12x_plugin.cli import main
from sm12x_plugin.core import source, tuning
from sm12x_plugin.engines.sglang import compat as sglang
from sm12x_plugin.engines.sglang import hooks
from sm12x_plugin.engines.vllm import compat as vllm
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.doctor.conftest import install_cards, traps
from tests.formats import CHANGES, write_format
from tests.support.tunings import record


def test_it_imports_no_engine_itself():
    script = (
        "import sys\nfrom sm12x_plugin.cli import main\nmain(['doctor', '--gpu', '12.0', '-v'])\n"
        "assert not {'torch', 'triton', 'vllm', 'sglang', 'flashinfer'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "capability 12.0" in result.stdout and "triton" in result.stdout


def test_it_lists_the_cards_tuning(doctor, cache, monkeypatch, capsys):
    install_cards(monkeypatch, (12, 0))
    path, experts = tuning.path_for((12, 0), 188, triton.__version__), MoeSpec(32, 4, 1024, 256)
    tuning.save_plans(path, {"a shape": []})
    record(experts, sglang.ENGINE.identify("triton", "triton"), path=path)
    record(experts, vllm.ENGINE.identify("triton", "auto", release="0.1.0"), path=path)
    (found,) = doctor(vllm="0.36.0")["tuning"]
    assert (found["file"], found["shapes"]) == (str(path), ["a shape"])
    assert [timing["due"] for timing in found["timings"]] == [False, True]
    assert doctor("--gpu", "12.0")["tuning"] == []
    assert main(["doctor"]) == 0 and "Theirs was 1.25x as fast" in capsys.readouterr().out


def test_it_shows_the_races_table_and_the_variants_to_avoid(doctor, cache, monkeypatch, capsys):
    install_cards(monkeypatch, (12, 0))
    path, layer = tuning.path_for((12, 0), 188, triton.__version__), MoeSpec(32, 4, 1024, 256)
    record(
        layer, vllm.ENGINE.baseline("moe", "fp8", "triton"), (0.5, 0.8, 2), (1, 4, 64), path=path
    )
    tuning.save_faults(path, [tuning.Fault(layer.key, "moe block decode", True, "it hung")])
    assert [list(row.values())[1:] for row in doctor()["tuning"][0]["kernels"]] == [
        ["1 to 4", "25.0 to 40.0", "50.0 to 50.0", "sm12x"],
        ["64", "100.0", "50.0", "Theirs"],
    ]
    assert main(["doctor"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "25.0 to 40.0" in printed and "moe block decode is avoided: it hung" in printed


def test_a_tuning_file_for_another_triton_is_named(doctor, cache, monkeypatch):
    install_cards(monkeypatch, (12, 0))
    tuning.save_plans(path := tuning.path_for((12, 0), 188, "3.0.0"), {"a shape": []})
    assert f"{path} is not used" in traps(doctor())["unused-tuning"]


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


def test_patterns_pick_the_layers_of_each_format(doctor, tmp_path):
    def config(pattern, order=1):
        groups, targets = {}, [("compressed-block", "re:.*attn.*"), ("compressed-nvfp4", pattern)]
        for name, target in targets[::order]:
            whole = CHANGES[name]["quantization_config"]
            groups[name] = whole["config_groups"]["group_0"] | {"targets": [target]}
        return write_format(
            tmp_path, "block", quantization_config=whole | {"config_groups": groups}
        )

    for order in (1, -1):
        report = doctor(config("re:.*mlp.*_proj$", order), "--gpu", "12.0")
        assert report["model"]["moe"]["format"] == "NVFP4"
    for broken in ("re:(", "re:a{99999999999999999999}", r"re:(?:.|\w|\S)+\d{9}"):
        assert main(["doctor", str(config(broken)), "--gpu", "12.0"]) == 1


def test_an_sglang_without_the_wo_a_helper_is_supported_but_keeps_wo_a_off_our_kernel(monkeypatch):
    monkeypatch.setattr(source, "package_folder", lambda name: "a folder")
    monkeypatch.setattr(source, "definition", lambda target: None)
    assert hooks.WO_A.why_off() is None and not hooks.WO_A_EINSUM.still_needed()
