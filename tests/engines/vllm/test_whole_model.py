"""Doctor's commands and the docs', through vLLM, to every layer of a model of real size."""

import pytest

from tests.engines import recipes, tables, whole_model
from tests.engines.doctor import ask_about


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", whole_model.cases(metafunc.config))


def test_it_starts_as_doctor_says(case, tmp_path):
    whole_model.assert_it_starts_or_is_refused(case, tmp_path)


@pytest.mark.newest
@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", recipes.RECIPES["vllm"])
def test_a_documented_command_starts_on_the_plugins_kernels(recipe, tmp_path):
    answer = ask_about(recipes.command_of(recipe, "vllm", tmp_path))
    assert answer.verdict == "starts", answer.said()
    assert answer.taken & {"moe", "dense"} == recipes.RECIPES["vllm"][recipe][1]


@pytest.mark.newest
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", tables.TABLES)
def test_the_docs_table_is_current(name):
    page = tables.TABLES[name].page
    assert tables.rewritten(name, "vllm") == page.read_text(), "run python -m tests.engines.tables"
