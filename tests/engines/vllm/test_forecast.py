"""Doctor's predictions, beside the kernels that real vLLM ends on."""

import json

import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.engines.vllm.compat import ENGINE
from sm12x_plugin.policy.deployment import NONE, OURS
from tests.engines.vllm.conftest import on_card
from tests.engines.vllm.survey import survey
from tests.formats import CHANGES, write_format
from tests.support.tiers import tiered

NO_NVCC = {"CUDA_HOME": "/no/such/folder", "VLLM_HAS_FLASHINFER_CUBIN": "0"}
MACHINES = {
    **{card: (card, {}) for card in ("7.5", "8.0", "8.9", "9.0", "10.0", "12.0", "12.1")},
    "10.0 without nvcc": ("10.0", NO_NVCC),
    "12.0 without nvcc": ("12.0", NO_NVCC),
    "12.0, ours asked for": ("12.0", {"SM12X_PREFER": "moe,linear"}),
    "9.0, forced, DeepGEMM off": ("9.0", {"SM12X_FORCE": "1", "VLLM_USE_DEEP_GEMM": "0"}),
}


def family_of(kernel):
    if kernel.startswith(("error", "Sm12x")):
        return NONE if kernel.startswith("error") else OURS
    return ENGINE.baseline(kernel, "").name


@pytest.mark.parametrize("machine", tiered(MACHINES, ["12.0"]))
def test_every_format_is_predicted(machine, tmp_path, monkeypatch, capsys):
    card, environment = MACHINES[machine]
    folders = {name: write_format(tmp_path, name) for name in CHANGES}
    actual = on_card(card, survey, folders, **environment)
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    predicted = {}
    for name, folder in folders.items():
        capsys.readouterr()
        assert main(["doctor", str(folder), "--gpu", card, "--json"]) == 0
        for row in json.loads(capsys.readouterr().out)["engines"]["vllm"]["layers"]:
            predicted[name, row["layer"], False] = row["without_plugin"]
            predicted[name, row["layer"], True] = row["with_plugin"]
    assert predicted.keys() == actual.keys()
    if card == "12.0":
        native = actual["v4-flash", "moe", False].startswith("DeepGemm")
        shares = native and "SM12X_PREFER" not in environment
        expected = "Sm12x and DeepGemmFP4Experts" if shares else "Sm12xExperts"
        assert actual["v4-flash", "moe", True] == expected
        assert actual["mxfp8", "moe", True] == "Sm12xExperts"
    assert {
        key: (predicted[key], kernel)
        for key, kernel in actual.items()
        if predicted[key] != family_of(kernel)
    } == {}
