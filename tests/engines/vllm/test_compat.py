"""The installed vLLM, against what the plugin relies on."""

import pytest

from sm12x_plugin.engines.vllm import compat, features
from tests.engines import contracts
from tests.engines.vllm.conftest import on_card
from tests.engines.vllm.survey import survey_of_an_untested_release, survey_without_the_plugin
from tests.formats import write_format


def test_every_feature_is_on_and_every_name_loads():
    contracts.assert_the_release_keeps_the_contract(compat, features)


def test_the_adapters_reach_vllm_through_compat_alone():
    contracts.assert_only_listed_names_are_used(compat)


@pytest.mark.newest
def test_a_process_that_has_not_enabled_the_plugin_parses_no_source(tmp_path):
    folders = {name: write_format(tmp_path, name) for name in ("block", "v4-flash")}
    picks, parsed = on_card("12.0", survey_without_the_plugin, folders)
    assert parsed == 0 and not any("error" in kernel for kernel in picks.values())


@pytest.mark.newest
def test_an_untested_release_keeps_what_passes_its_contract_and_hears_of_the_rest(tmp_path):
    folders = {name: write_format(tmp_path, name) for name in ("block", "v4-flash")}
    picks, lines = on_card("12.0", survey_of_an_untested_release, folders, SM12X_OPS="moe,linear")
    assert picks["block", "dense", True] == "Sm12xLinearKernel"
    assert (picks["block", "moe", True] == "Sm12xExperts") is compat.ENGINE.is_among(">=0.35")
    assert not picks["v4-flash", "moe", True].startswith(("Sm12x", "error"))
    assert any("off: MXFP4 experts" in line and "has not been tested" in line for line in lines)
