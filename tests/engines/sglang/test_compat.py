"""The installed SGLang, against what the plugin relies on."""

import pytest

from sm12x_plugin.engines.sglang import compat, features
from sm12x_plugin.engines.sglang.enable import installer
from tests.engines import contracts
from tests.engines.sglang.conftest import on_card
from tests.formats import write_format
from tests.support.sglang_launches import become_scheduler


def test_every_feature_is_on_and_every_name_loads(scheduler):
    contracts.assert_the_release_keeps_the_contract(compat, features)


def test_every_hook_took(scheduler):
    for feature in features.ALL:
        for hook in feature.hooks:
            if hook.still_needed():
                __import__(hook.module)
    assert [why for why in map(installer.why_off, features.ALL) if why] == []


def test_the_adapters_reach_sglang_through_compat_alone():
    contracts.assert_only_listed_names_are_used(compat)


@pytest.mark.parametrize("version", contracts.UNSEEN_VERSIONS)
def test_a_version_number_turns_nothing_off(version, monkeypatch):
    contracts.assert_it_turns_nothing_off(compat, features, version, monkeypatch)


def _without_the_plugin(folder):
    become_scheduler(folder)
    return contracts.files_parsed()


@pytest.mark.newest
def test_a_process_that_has_not_enabled_the_plugin_parses_no_source(tmp_path):
    assert on_card("12.0", _without_the_plugin, write_format(tmp_path, "block")) == 0
