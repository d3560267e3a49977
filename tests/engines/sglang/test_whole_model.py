"""Doctor's command, through SGLang's parser, to every layer of a model of real size."""

import pytest

from sm12x_plugin.engines.sglang import forecast
from sm12x_plugin.policy.memory import GIB
from tests.engines import recipes, whole_model
from tests.engines.sglang.builder import build


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", whole_model.cases(metafunc.config))


def assert_it_would_start(built, card):
    """The two things that SGLang finds out only once the weights have loaded."""
    settings = built.settings
    free = whole_model.MEMORY[card] - 1.5 * GIB
    assert settings["mem_fraction_static"] * free > built.weight_bytes
    for phase in ("prefill", "decode"):
        assert settings[f"dsa_{phase}_backend"] in (None, "flashinfer_sparse_mla")


def test_it_starts_as_doctor_says(case, on_eight_cards, tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "_deep_gemm_exports", lambda *names: True)
    folder, ranks = whole_model.folder_of(case, tmp_path), str(case.ranks)
    report = whole_model.ask_doctor("sglang", folder, "--gpu", case.card, "--tp", ranks)
    if report["command"]:
        built = on_eight_cards(case.card, build, *whole_model.split(report["command"]))
        whole_model.assert_it_starts(built, report, case.card, str)
        assert_it_would_start(built, case.card)
    else:
        # With a fraction, the plugin does not refuse by the estimate that doctor has too.
        plain = ["sglang", "serve", "--model-path", str(folder), "--plugin", "sm12x"]
        plain += ["--tp-size", ranks, "--mem-fraction-static", "0.9"]
        layouts = [plain, [*plain, "--ep-size", ranks]][: case.ranks]
        whole_model.assert_none_starts(
            (on_eight_cards(case.card, build, words) for words in layouts), case.card
        )


@pytest.mark.newest
@pytest.mark.parametrize("recipe", recipes.RECIPES["sglang"])
def test_a_documented_command_starts_on_the_plugins_kernels(recipe, on_eight_cards, tmp_path):
    built = on_eight_cards("12.0", build, *recipes.command_of(recipe, "sglang", tmp_path))
    assert built.error is None, built.error
    assert built.rejected == []
    assert_it_would_start(built, "12.0")
    ours = {kernel.layer for kernel in built.kernels if kernel.name.lower().startswith("sm12x")}
    assert ours == recipes.RECIPES["sglang"][recipe]
