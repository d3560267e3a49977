import sys
from types import ModuleType

import pytest

from sm12x_plugin.engines.hooks import Hook, install


@pytest.fixture
def engine(monkeypatch):
    class Platform:
        def method(self, x):
            return x

        @classmethod
        def on_class(cls, x):
            return x

        @staticmethod
        def static(x):
            return x

    module = ModuleType("an_engine")
    module.Platform, module.function = Platform, lambda x: x
    monkeypatch.setitem(sys.modules, "an_engine", module)
    return module


def plus_one(target, parameters=()):
    return Hook(target, parameters, lambda original, *args: original(*args) + 1)


def test_every_kind_of_target_is_wrapped_once(engine):
    names = ["function", "Platform.method", "Platform.on_class", "Platform.static"]
    for _ in range(2):
        assert install(*(plus_one(f"an_engine:{name}") for name in names)) is None
    platform = engine.Platform()
    calls = [engine.function, platform.method, engine.Platform.on_class, platform.static]
    assert [call(1) for call in calls] == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (plus_one("no_such_engine:function"), "no_such_engine:function has moved"),
        (plus_one("an_engine:Platform.gone"), "an_engine:Platform.gone has moved"),
        (plus_one("an_engine:Platform.static", ("y",)), "takes ('x',), not ('y',)"),
    ],
)
def test_one_moved_target_keeps_the_whole_set_out(engine, broken, reason):
    assert reason in install(plus_one("an_engine:function"), broken)
    assert engine.function(1) == 1
