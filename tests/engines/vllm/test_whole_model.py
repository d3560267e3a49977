"""Doctor's command, through vLLM's parser, to every layer of a model of real size."""

import pytest

from tests.engines import recipes, whole_model
from tests.engines.vllm.builder import build
from tests.engines.vllm.test_forecast import family_of
from tests.support.tiers import tiered


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", whole_model.cases(metafunc.config))


def test_it_starts_as_doctor_says(case, on_eight_cards, tmp_path):
    folder = whole_model.folder_of(case, tmp_path)
    report = whole_model.ask_doctor("vllm", folder, "--gpu", case.card, "--tp", case.ranks)
    if report["command"]:
        built = on_eight_cards(case.card, build, *whole_model.split(report["command"]))
        whole_model.assert_it_starts(built, report, case.card, family_of)
    else:
        plain = ["vllm", "serve", str(folder), "--plugin", "sm12x", "-tp", str(case.ranks)]
        layouts = [plain, [*plain, "--enable-expert-parallel"]][: case.ranks]
        whole_model.assert_none_starts(
            (on_eight_cards(case.card, build, words) for words in layouts), case.card
        )


@pytest.mark.newest
@pytest.mark.parametrize("recipe", tiered(recipes.RECIPES["vllm"], always=["README.md"]))
def test_a_documented_command_starts_on_the_plugins_kernels(recipe, on_eight_cards, tmp_path):
    built = on_eight_cards("12.0", build, *recipes.command_of(recipe, "vllm", tmp_path))
    assert built.error is None, built.error
    assert built.rejected == []
    ours = {kernel.layer for kernel in built.kernels if kernel.name.lower().startswith("sm12x")}
    assert ours == recipes.RECIPES["vllm"][recipe]
