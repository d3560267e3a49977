"""Whether a model starts, on how many cards, and with what command."""

import re
import shlex

import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.engines import source
from sm12x_plugin.policy.memory import GIB
from tests.doctor.conftest import install_cards, traps
from tests.formats import CHANGES, write_format
from tests.support import real_sizes

V3, V4 = "deepseek-v3", "deepseek-v4-flash"
ENGINES = "vllm", "sglang"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("flags", "trap", "words"),
    [
        (f"{V4} --gpu 12.0 --tp 3", "uneven-heads", "64 attention heads .*on 2 of these"),
        (f"{V4} --gpu 12.0 --tp 1", "does-not-fit", "on 2 of these"),
        (f"{V3} --gpu 12.0 --tp 6", "uneven-heads", "on 8 of these"),
        (f"{V3} --gpu 2xSpark", "does-not-fit", "on 8 of these"),
        (f"{V3} --gpu 5090", "does-not-fit", "Nor does it start on up to 16"),
        (f"{V4} --gpu 12.0 --gpu 12.0 --tp 8", "too-few-cards", "8 cards, and has 2"),
    ],
)
def test_what_cannot_start_gets_the_reason_and_no_command(doctor, engine, flags, trap, words):
    report = doctor("--strict", *flags.split(), status=1)
    assert doctor(*flags.split()) == report
    found = report["engines"][engine]
    assert (found["verdict"], found["command"], found["commands"]) == ("cannot start", None, [])
    assert re.search(words, traps(report, engine, "fatal")[trap])
    assert "not known" not in str(found["layers"]) and "unchecked-pcie" not in traps(report, engine)


@pytest.mark.parametrize(
    ("model", "cards", "ranks"),
    [(V4, ["12.0"], 2), (V4, ["12.0"] * 4, 2), (V4, ["8x 5090"], 8), (V3, ["12.0"], 8)],
)
def test_the_smallest_layout_that_fits(doctor, model, cards, ranks):
    report = doctor("--strict", model, *(f"--gpu={card}" for card in cards))
    assert report["model"]["tensor_parallel_size"] == ranks
    for engine in report["engines"].values():
        assert engine["verdict"] == "starts" and f"-size {ranks} " in engine["command"]
        assert engine["memory"]["context_length"] >= 32_768


def test_the_command_is_complete(doctor, monkeypatch):
    monkeypatch.setenv("SM12X_OPS", "moe,linear")
    vllm, sglang = (e["command"] for e in doctor(V4, "--gpu", "12.0")["engines"].values())
    for command in (vllm, sglang):
        assert command.startswith("env SM12X_OPS=moe,linear ")
        for flag in ("--plugin sm12x", "--speculative-", "--tool-call-parser", "--reasoning-"):
            assert flag in command
    assert "--mem-fraction-static 0.9" in sglang


def test_a_checkpoint_with_a_dspark_drafter_is_not_given_mtp(doctor, tmp_path):
    model = real_sizes.write_model(tmp_path, "v4-flash", dspark_block_size=5)
    engines = doctor(model, "--gpu", "12.0", "--tp", 4)["engines"]
    assert '"method":"dspark"' in engines["vllm"]["command"].replace(" ", "")
    assert "--speculative-algorithm DSPARK" in engines["sglang"]["command"]


def test_sglang_is_told_to_keep_engrams_tables_on_the_host(doctor, tmp_path):
    text = real_sizes.CONFIGS["v4.1-flash"]["text_config"] | dict(engram_layer_ids=[1])
    model = real_sizes.write_model(tmp_path, "v4.1-flash", text_config=text)
    command = doctor(model, "--gpu", "12.0", "--tp", 4)["engines"]["sglang"]["command"]
    assert """--engram-config '{"placement":"cpu"}'""" in command


def test_speculation_is_left_out_where_its_layer_does_not_fit(doctor, tmp_path):
    model = real_sizes.write_model(tmp_path, "v3", num_hidden_layers=67)
    report = doctor(model, "--gpu", "12.0", "--tp", 8)
    assert "--speculative" not in report["engines"]["vllm"]["command"]
    assert "no-room-for-drafts" in traps(report, "vllm", "advice")


@pytest.mark.parametrize(("layers", "is_tight"), [(61, False), (68, True)])
def test_a_fit_within_the_error_of_the_estimate(doctor, tmp_path, layers, is_tight):
    model = real_sizes.write_model(tmp_path, "v3", num_hidden_layers=layers)
    assert ("tight-fit" in traps(doctor(model, "--gpu", "12.0", "--tp", 8))) is is_tight


def test_each_spark_gets_its_command_and_a_safe_fraction(doctor):
    report = doctor(V4, "--gpu", "2x Spark")
    for name, fraction in zip(
        ENGINES, ("--gpu-memory-utilization", "--mem-fraction-static"), strict=True
    ):
        commands = list(map(shlex.split, report["engines"][name]["commands"]))
        assert [words[words.index("--node-rank") + 1] for words in commands] == ["0", "1"]
        assert all(float(words[words.index(fraction) + 1]) <= 0.85 for words in commands)
        assert ["--headless" in words for words in commands] == [False, name == "vllm"]
        assert "unified-memory" in traps(report, name, "advice")


def test_weights_by_part_and_format(doctor, tmp_path):
    """The ignore list leaves most of the attention in bf16."""
    report = doctor(real_sizes.write_model(tmp_path, "v3.2-nvfp4"), "--gpu", "12.0", "--tp", 8)
    memory = report["engines"]["vllm"]["memory"]
    sizes = {(row["part"], row["format"]): row["bytes"] for row in memory["weights"]}
    assert sum(sizes.values()) == memory["weight_bytes"]
    assert sizes["experts", "NVFP4"] == 58 * 256 * 3 * 7168 * 256 * 9 // 16
    assert sizes["attention", "NVFP4"] == 61 * 7168 * 2048 * 9 // 16
    assert sizes["attention", "unquantized"] > 3 * GIB
    assert memory["weight_bytes"] + memory["draft_bytes"] + memory["cache_bytes"] < 91 * GIB


def test_integer_weights_are_counted_by_their_bits(doctor, tmp_path):
    awq = dict(quant_method="awq", bits=4, group_size=64)
    report = doctor(
        real_sizes.write_model(tmp_path, "v3", quantization_config=awq), "--gpu", "12.0"
    )
    experts = report["engines"]["vllm"]["memory"]["weights"][0]
    assert report["model"]["tensor_parallel_size"] == 4
    assert experts["bytes"] == 58 * 256 * 3 * 7168 * 512 * 17 // 32


@pytest.mark.parametrize(
    "layout",
    [{"hybrid_override_pattern": "M*E"}, {"enable_moe_block": True}, {"block_configs": [{}]}],
)
def test_the_verdict_says_so_where_memory_cannot_be_counted(tmp_path, capsys, layout):
    model = real_sizes.write_model(tmp_path, "v3", **layout)
    assert main(["doctor", str(model), "--gpu", "12.0"]) == 0
    assert capsys.readouterr().out.partition("\n")[0].endswith("Its memory was not checked")


def test_without_a_gpu_the_guard_fails(doctor, monkeypatch):
    install_cards(monkeypatch)
    assert list(traps(doctor("--strict", V4, status=1), "vllm", "fatal")) == ["no-gpu"]
    old = doctor("--strict", V4, status=1, software=dict(driver=575, runtime=13))
    assert "needs 580" in traps(old, "vllm", "fatal")["old-driver"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("software", "severity"),
    [({}, "change"), (dict(pip_nvcc=(13, 0)), "removed"), (dict(deep_gemm_nvcc=(13, 0)), None)],
)
def test_sparse_attention_without_a_toolkit(doctor, engine, software, severity):
    found = doctor(V4, "--gpu", "12.0", nvcc=None, software=software)["engines"][engine]
    assert {t["name"]: t["severity"] for t in found["traps"]}.get("indexer-needs-nvcc") == severity
    assert found["verdict"] == ("starts with changes" if severity == "change" else "starts")


@pytest.mark.parametrize("allowed", ["other, sm12x", ""])
def test_lists_with_which_vllm_does_not_load_the_plugin(doctor, monkeypatch, allowed):
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    report = doctor("--strict", V4, "--gpu", "12.0", status=1)
    assert list(traps(report, "vllm", "change")) == ["plugin-not-allowed"]
    assert re.match("env VLLM_PLUGINS=(other,)?sm12x ", report["engines"]["vllm"]["command"])


def test_a_misspelt_variable(doctor, monkeypatch):
    monkeypatch.setenv("SM12X_OP", "moe")
    assert "is SM12X_OPS" in traps(doctor("--gpu", "12.0"))["unknown-variable"]


@pytest.mark.parametrize(
    ("change", "trap", "is_fatal"),
    [
        ({"scale_fmt": "UE8M0"}, "scale-format-ignored", False),
        ({"fmt": "e5m2"}, "e5m2-weights", True),
    ],
)
def test_fields_that_the_engines_pass_over(doctor, tmp_path, change, trap, is_fatal):
    quantization = CHANGES["block"]["quantization_config"] | change
    model = write_format(tmp_path, "block", quantization_config=quantization)
    report = doctor(model, "--gpu", "12.0")
    assert trap in traps(report) and (trap in traps(report, "vllm", "fatal")) is is_fatal


def test_an_activation_that_the_engines_refuse(doctor, tmp_path):
    report = doctor(write_format(tmp_path, "v4-flash", hidden_act="SiLU"), "--gpu", "12.0")
    assert "'SiLU'" in traps(report, "sglang", "fatal")["unknown-model"]


def test_a_config_of_another_name(doctor, tmp_path):
    other = (write_format(tmp_path, "block") / "config.json").rename(tmp_path / "other.json")
    assert list(traps(doctor(other, "--gpu", "12.0"), "vllm", "change")) == ["other-config"]


def test_the_verdict_comes_first_and_the_hooks_only_on_request(tmp_path, capsys):
    def printed(*flags):
        assert main(["doctor", str(model), "--gpu", "12.0", *flags]) == 0
        return capsys.readouterr().out

    model = write_format(tmp_path, "unquantized")
    text = printed()
    assert re.match(r".*: it starts, at TP 1\n\nTo serve it\n  .* --plugin sm12x .*\n\nWhat", text)
    assert "  nothing: " in text and "\x1b" not in text and "Hooks" not in text
    assert ("Hooks" in printed("-v")) is any(map(source.package_folder, ENGINES))


def test_fp8_is_offered_for_an_nvfp4_checkpoints_16_bit_layers(doctor, tmp_path):
    name, nvfp4 = "unquantized-dense-layers", real_sizes.write_model(tmp_path, "v3.2-nvfp4")
    report = doctor(nvfp4, "--gpu", "12.0")
    offer = traps(report, "vllm", "advice")[name]
    saved = 61 * (2112 * 7168 + 3072 * 1536) / GIB
    assert f"save {saved:.2f} GiB of that, at a loss" in offer
    assert "q_b_proj" in offer and not re.search("o_proj|kv_b|indexer|mlp|lm_head", offer)
    assert name not in traps(report, "sglang") and name not in traps(doctor(V3, "--gpu", "12.0"))

    command = "vllm", "serve", nvfp4, "-tp", 8, "--plugin", "sm12x", *shlex.split(offer)[-2:]
    taken_up = traps(doctor("--gpu", "12.0", "--", *command))
    assert name not in taken_up and "--quantization-config" in taken_up["flag-not-forecast"]


def test_fp6_needs_a_release_that_loads_it(doctor, tmp_path):
    model = write_format(tmp_path, "compressed-mxfp6", n_routed_experts=None)
    (row,) = doctor(model, "--gpu", "12.0", vllm="0.36.0")["engines"]["vllm"]["layers"]
    assert (row["without_plugin"], row["with_plugin"]) == ("Humming (weight-only)", "sm12x")
    older = traps(doctor(model, "--gpu", "12.0", vllm="0.34.0"), "vllm", "fatal")
    assert "refuses these checkpoints in MX-FP6" in older["no-dense-kernel"]


def test_ignored_dense_layers_are_not_claimed_in_a_layout_that_is_not_counted(doctor, tmp_path):
    quantization = CHANGES["compressed-nvfp4"]["quantization_config"]
    ignored = quantization | dict(ignore=["re:.*self_attn.*", r"re:.*mlp\.(?!experts).*"])
    model = write_format(
        tmp_path, "compressed-nvfp4", quantization_config=ignored, enable_moe_block=True
    )
    layers = doctor(model, "--gpu", "12.0")["engines"]["vllm"]["layers"]
    assert [row["with_plugin"] for row in layers] == ["sm12x", "torch"]
