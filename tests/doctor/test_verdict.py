"""What doctor says without an engine, and of the machine."""

import json

import pytest

from sm12x_plugin.checkpoint import files
from sm12x_plugin.doctor import machine
from sm12x_plugin.doctor import traps as checks
from tests.doctor.conftest import install_cards, traps
from tests.formats import CHANGES, write_format

V3, V4 = "deepseek-v3", "deepseek-v4-flash"


@pytest.mark.parametrize(
    ("question", "verdict"),
    [
        (f"{V4} --gpu 1x5090", "cannot start"),
        (f"{V4} --gpu 12.0 --tp 1", "cannot start"),
        (f"{V3} --gpu 2xSpark", "cannot start"),
        (f"--gpu 2xSpark -- vllm serve {V3} -tp 2", "cannot start"),
        (f"--gpu 2xSpark -- vllm serve {V3} --cpu-offload-gb 500", "not known"),
        (f"{V4} --gpu 12.0 --tp 2", "not known"),
        (f"{V4} --gpu 12.0 --tp 4096", "not known"),
        (f"{V3} --gpu 8.9", "not known"),
    ],
)
def test_without_an_engine_only_the_size_tells(doctor, question, verdict):
    engines = doctor("--strict", *question.split(), status=1)["engines"].values()
    assert {(engine["verdict"], engine["command"]) for engine in engines} == {(verdict, None)}


def test_the_size_is_the_indexs_where_there_is_one(doctor, tmp_path):
    model = write_format(tmp_path, "block")
    index = dict(metadata=dict(total_size=200 * 2**30), weight_map={"a": "absent.safetensors"})
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    found = traps(doctor(model, "--gpu", "1x RTX PRO 6000"), "vllm", "fatal")
    assert "at least 180 GiB, and the cards have 95" in found["does-not-fit"]


def test_without_a_gpu_the_guard_fails(doctor, monkeypatch):
    install_cards(monkeypatch)
    assert list(traps(doctor("--strict", V4, status=1), "vllm", "fatal")) == ["no-gpu"]
    old = doctor("--strict", V4, status=1, software=dict(driver=575, runtime=13))
    assert "needs 580" in traps(old, "vllm", "fatal")["old-driver"]


@pytest.mark.parametrize(
    ("software", "severities"),
    [({}, ["change"]), (dict(pip_nvcc=(13, 0)), ["removed"]), (dict(deep_gemm_nvcc=(13, 0)), [])],
)
def test_sparse_attention_without_a_toolkit(software, severities):
    question = files.find(V4).model, machine.named_cards("12.0")
    found = checks.of_toolkit(*question, machine.Software({}, None, **software))
    assert [trap.severity for trap in found] == severities


@pytest.mark.parametrize(
    ("engine", "allowed"), [("vllm", "a, sm12x"), ("vllm", ""), ("sglang", "a")]
)
def test_lists_with_which_an_engine_does_not_load_the_plugin(doctor, monkeypatch, engine, allowed):
    monkeypatch.setenv(f"{engine.upper()}_PLUGINS", allowed)
    report = doctor("--strict", "--gpu", "12.0", status=1)
    assert list(traps(report, engine)) == ["plugin-not-allowed"]


def test_a_misspelt_variable(doctor, monkeypatch):
    monkeypatch.setenv("SM12X_OP", "moe")
    assert "is SM12X_OPS" in traps(doctor("--gpu", "12.0"))["unknown-variable"]


def test_a_triton_that_emulates_fp8_on_a_spark(doctor):
    assert "3.7.1" in traps(doctor("--gpu", "12.1", triton="3.7.1"))["old-triton-on-sm121"]
    assert traps(doctor("--gpu", "12.0", triton="3.7.1")) == {}


def test_a_field_that_the_engines_pass_over(doctor, tmp_path):
    quantization = CHANGES["block"]["quantization_config"] | {"scale_fmt": "UE8M0"}
    model = write_format(tmp_path, "block", quantization_config=quantization)
    assert "scale-format-ignored" in traps(doctor(model, "--gpu", "12.0"), "vllm", "advice")


def test_a_config_of_another_name(doctor, tmp_path):
    other = (write_format(tmp_path, "block") / "config.json").rename(tmp_path / "other.json")
    assert list(traps(doctor(other, "--gpu", "12.0"), "vllm", "unknown")) == ["other-config"]
