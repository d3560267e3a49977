import pytest

from sm12x_plugin.core import settings
from sm12x_plugin.policy.options import Options


@pytest.mark.parametrize(("text", "on"), [("1", True), (" True", True), ("0", False), ("", False)])
def test_switches(monkeypatch, text, on):
    monkeypatch.setenv(settings.FORCE, text)
    assert settings.is_on(settings.FORCE) is on


def test_a_switch_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv(settings.PLUGIN, "sm12x")
    with pytest.raises(ValueError, match="SM12X_PLUGIN is 'sm12x'; expected 1 or 0"):
        settings.is_on(settings.PLUGIN)


@pytest.mark.parametrize(
    ("value", "ops"),
    [
        ("", ("moe", "linear", "mhc", "moe_block", "attention")),
        ("Linear, moe", ("moe", "linear")),
        ("moe", ("moe",)),
        ("none", ()),
    ],
)
def test_the_choice_of_ops(monkeypatch, value, ops):
    monkeypatch.setenv("SM12X_OPS", value)
    assert Options.from_environment().ops == ops


@pytest.mark.parametrize("value", ["dense", "moe,none"])
@pytest.mark.parametrize("variable", ["SM12X_OPS", "SM12X_PREFER"])
def test_an_unknown_op_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match="expected some of moe,linear"):
        Options.from_environment()
