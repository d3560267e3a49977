import json
import re
import shlex
import subprocess
import sys

import pytest
import torch
import triton

from sm12x_plugin.cli import main
from sm12x_plugin.core import tuning
from sm12x_plugin.core.layers import MoeSpec
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines import source
from sm12x_plugin.engines.sglang import compat as sglang
from sm12x_plugin.engines.sglang import selection
from sm12x_plugin.engines.vllm import compat as vllm
from tests.doctor.conftest import install_cards, traps
from tests.formats import CHANGES, write_format
from tests.support.tunings import record

V3 = dict(hidden_size=7168, moe_intermediate_size=2048, intermediate_size=18432)
HEADS = dict(num_attention_heads=96)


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
        assert "on this card, Theirs was 1.25x as fast" in experts["why"]
    assert doctor(model, "--tp", 2)["engines"]["vllm"]["layers"][0]["with_plugin"] == "sm12x"
    assert doctor(model, "--gpu", "12.0")["tuning"] == []
    assert main(["doctor"]) == 0 and "Theirs was 1.25x as fast" in capsys.readouterr().out


def test_it_shows_the_races_table_and_the_variants_to_avoid(doctor, cache, monkeypatch, capsys):
    install_cards(monkeypatch, (12, 0))
    path, layer = tuning.path_for((12, 0), 188, triton.__version__), MoeSpec(32, 4, 1024, 256)
    record(layer, vllm.ENGINE.sharing("triton"), (0.5, 0.8, 2), (1, 4, 64), path=path)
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


def test_a_size_whose_memory_is_not_known_is_not_said_to_start(doctor):
    remedy = traps(doctor("deepseek-v4-flash", "--gpu", "8.9", "--tp", 3))["uneven-heads"]
    assert "It divides over" in remedy and "It starts" not in remedy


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
        ("block-ue8m0", "--gpu 12.0 --tp 32", {}, "split-scale-block", "32 shards"),
        ("block-ue8m0", "--gpu 12.0 --tp 16", {}, None, None),
        ("channel", "--gpu 12.0 --tp 3", {}, "uneven-shards", "nor do the 32 experts"),
    ],
)
def test_a_trap_is_listed_only_where_it_applies(
    doctor, tmp_path, name, flags, versions, trap, words
):
    found = traps(doctor(write_format(tmp_path, name, **V3, **HEADS), *flags.split(), **versions))
    assert found.keys() - {"unified-memory", "unchecked-pcie", "unchecked-memory"} == (
        {trap} if trap else set()
    )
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
    model = write_format(
        tmp_path,
        "block",
        moe_intermediate_size=2560,
        n_shared_experts=0,
        first_k_dense_replace=0,
        **HEADS,
    )
    engines = doctor(model, "--gpu", "12.0", "--tp", ranks)["engines"]
    assert ("--enable-expert-parallel" in engines["vllm"]["command"]) is needs_flag
    assert (f"--ep-size {ranks}" in engines["sglang"]["command"]) is needs_flag
    # The forecast is of that command.
    assert [engine["layers"][0]["with_plugin"] for engine in engines.values()] == ["sm12x"] * 2


def test_patterns_pick_the_layers_of_each_format(doctor, tmp_path):
    def config(pattern, order=1):
        groups, targets = {}, [("compressed-block", "re:.*attn.*"), ("compressed-nvfp4", pattern)]
        for name, target in targets[::order]:
            whole = CHANGES[name]["quantization_config"]
            groups[name] = whole["config_groups"]["group_0"] | {"targets": [target]}
        return write_format(
            tmp_path, "block", quantization_config=whole | {"config_groups": groups}
        )

    report = doctor(config("re:.*mlp.*_proj$"), "--gpu", "12.0")
    assert report["model"]["moe"]["format"] == "NVFP4"
    layers = report["engines"]["vllm"]["layers"]
    rows = {row["layer"]: row["without_plugin"] for row in layers}
    assert rows == {"moe": "FlashInfer", "dense": "DeepGEMM", "dense, NVFP4": "FlashInfer"}
    assert [row["with_plugin"] for row in layers] == ["sm12x"] * 3
    assert doctor(config("re:.*mlp.*_proj$", order=-1), "--gpu", "12.0") == report
    for broken in ("re:(", "re:a{99999999999999999999}"):
        assert main(["doctor", str(config(broken)), "--gpu", "12.0"]) == 1


def test_the_command_is_quoted(doctor, tmp_path):
    model = write_format(tmp_path / "it's $(odd); a folder", "block")
    for engine in doctor(model / "config.json", "--gpu", "12.0")["engines"].values():
        assert str(model) in shlex.split(engine["command"])


def test_an_sglang_without_the_wo_a_helper_is_supported_but_keeps_wo_a_off_our_kernel(monkeypatch):
    monkeypatch.setattr(source, "has", lambda target: False)
    assert selection.WO_A.why_off() is None
    assert not selection.serves_wo_a((12, 0), Options(force=False))


@pytest.mark.parametrize(
    ("name", "changes", "ranks", "why"),
    [
        ("mxfp8", {}, 2, "the plugin takes MXFP8"),
        ("compressed-mxfp4", {"moe_intermediate_size": 2304}, 8, "would pad the weights|by a path"),
        ("mxfp8", {"moe_intermediate_size": 2304, "n_routed_experts": 24}, 16, "is 144, which"),
        ("compressed-mxfp4", {"model_type": "gpt_oss"}, 1, "biases"),
    ],
)
def test_mx_experts(name, changes, ranks, why, tmp_path, capsys):
    folder = write_format(tmp_path, name, **changes)
    assert main(["doctor", str(folder), "--gpu", "12.0", "--tp", str(ranks), "--json"]) == 0
    engines = json.loads(capsys.readouterr().out)["engines"].values()
    assert engines and all(re.search(why, engine["layers"][0]["why"]) for engine in engines)
