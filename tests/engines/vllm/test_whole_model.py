"""Doctor's command, through vLLM's parser, to every layer of a model of real size."""

import pytest

from tests.engines import recipes, whole_model
from tests.engines.vllm.builder import build
from tests.engines.vllm.test_forecast import family_of


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", whole_model.cases(metafunc.config))


def test_every_layer_gets_a_kernel_that_takes_it(case, on_eight_cards, tmp_path):
    folder = whole_model.folder_of(case, tmp_path)
    rows, command = whole_model.ask_doctor("vllm", folder, case)
    built = on_eight_cards(case.card, build, command)
    stock = whole_model.without_plugin(command)
    if whole_model.is_refused(built, case, lambda: on_eight_cards(case.card, build, stock)):
        return
    assert [kernel for kernel in built.kernels if kernel.rejection] == []
    whole_model.assert_doctor_named(built.kernels, rows, family_of)


@pytest.mark.newest
@pytest.mark.parametrize("recipe", recipes.RECIPES["vllm"])
def test_a_documented_command_starts_on_the_plugins_kernels(recipe, on_eight_cards, tmp_path):
    built = on_eight_cards("12.0", build, *recipes.command_of(recipe, "vllm", tmp_path))
    assert built.error is None, built.error
    assert [kernel for kernel in built.kernels if kernel.rejection] == []
    ours = {kernel.layer for kernel in built.kernels if kernel.name.lower().startswith("sm12x")}
    assert ours == {"moe", "dense"}
