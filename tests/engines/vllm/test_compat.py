"""The installed vLLM, against what the plugin relies on."""

import pytest

from sm12x_plugin.engines.vllm import compat, features
from tests.engines import contracts
from tests.engines.vllm.conftest import on_card
from tests.formats import write_format


def test_every_feature_is_on_and_every_name_loads():
    contracts.assert_the_release_keeps_the_contract(compat, features)


def test_the_adapters_reach_vllm_through_compat_alone():
    contracts.assert_only_listed_names_are_used(compat)


def _without_the_plugin(folder):
    from vllm.plugins import load_general_plugins

    from sm12x_plugin.engines.vllm import standalone

    load_general_plugins()
    standalone.config_of(folder)
    return contracts.files_parsed()


@pytest.mark.newest
@pytest.mark.exhaustive  # SGLang's test covers the code that the two share.
def test_a_process_that_has_not_enabled_the_plugin_parses_no_source(tmp_path):
    assert on_card("12.0", _without_the_plugin, write_format(tmp_path, "v4-flash")) == 0


@pytest.mark.parametrize("version", contracts.UNSEEN_VERSIONS)
def test_a_version_number_turns_nothing_off(version, monkeypatch):
    contracts.assert_it_turns_nothing_off(compat, features, version, monkeypatch)
