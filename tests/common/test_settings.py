import pytest

from sm12x_plugin.common import settings


@pytest.mark.parametrize(("text", "on"), [("1", True), (" True", True), ("0", False), ("", False)])
def test_switches(monkeypatch, text, on):
    monkeypatch.setenv(settings.FORCE, text)
    assert settings.is_on(settings.FORCE) is on


def test_a_switch_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv(settings.PLUGIN, "sm12x")
    with pytest.raises(ValueError, match="SM12X_PLUGIN is 'sm12x'; expected 1 or 0"):
        settings.is_on(settings.PLUGIN)
