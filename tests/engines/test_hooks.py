import functools
import importlib
import sys

import pytest

from sm12x_plugin.engines import hooks, source
from sm12x_plugin.engines.hooks import Hook, State, Status, install, status, undo
from sm12x_plugin.engines.imports import when_imported

PLATFORMS = """
class Platform:
    def method(self, x):
        return x

    @classmethod
    def on_class(cls, x):
        return x

    @staticmethod
    def static(x):
        return x

def function(x):
    return x
"""


@pytest.fixture(autouse=True)
def _an_engine_on_disk(tmp_path, monkeypatch):
    (tmp_path / "an_engine").mkdir()
    (tmp_path / "an_engine/platforms.py").write_text(PLATFORMS)
    (tmp_path / "an_engine/__init__.py").write_text("from .platforms import Platform, function\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hooks, "_links", {})
    source._statements.cache_clear()
    yield
    for name in ("an_engine", "an_engine.platforms"):
        sys.modules.pop(name, None)


@pytest.fixture
def engine():
    return importlib.import_module("an_engine")


def plus_one(target, parameters=(), **more):
    return Hook(target, parameters, lambda original, *args: original(*args) + 1, "a reason", **more)


def test_every_kind_of_target_is_wrapped_once_and_comes_back(engine):
    names = ["function", "Platform.method", "Platform.on_class", "Platform.static"]
    together, before = (
        [plus_one(f"an_engine:{name}") for name in names],
        dict(vars(engine.Platform)),
    )

    def results():
        platform = engine.Platform()
        calls = [engine.function, platform.method, engine.Platform.on_class, platform.static]
        return [call(1) for call in calls]

    for _ in range(2):
        assert install(*together) is None
    assert results() == [2, 2, 2, 2]
    for _ in range(2):
        undo(*together)
    assert results() == [1, 1, 1, 1] and vars(engine.Platform) == before


def test_undoing_keeps_a_later_wrapper_of_someone_elses(engine):
    install(hook := plus_one("an_engine:function"))
    ours = engine.function
    engine.function = functools.wraps(ours)(lambda x: ours(x) * 10)
    undo(hook)
    assert engine.function(1) == 10


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (plus_one("no_such_engine:function"), "no_such_engine:function has moved"),
        (plus_one("an_engine.gone:function"), "an_engine.gone:function has moved"),
        (plus_one("an_engine:Platform.gone"), "an_engine:Platform.gone has moved"),
        (plus_one("an_engine:Platform.static", ("y",)), "takes ('x',), not ('y',)"),
    ],
)
def test_one_moved_target_keeps_the_whole_set_out(engine, broken, reason):
    assert status(broken).state is State.MOVED and reason in status(broken).problem
    assert reason in install(plus_one("an_engine:function"), broken)
    assert engine.function(1) == 1


def test_a_hook_that_is_no_longer_needed_stays_out(engine):
    hook = plus_one("an_engine:function", still_needed=lambda: False)
    assert install(hook) is None and engine.function(1) == 1
    assert status(hook) == Status(State.RETIRED)


def test_status_and_probes_import_nothing():
    assert status(plus_one("an_engine:Platform.on_class", ("cls", "x"))) == Status(State.ACTIVE)
    assert source.mentions("an_engine.platforms:Platform", "def static(x)")
    assert not source.mentions("an_engine.platforms:function", "def static(x)")
    assert "an_engine" not in sys.modules


def test_a_hook_can_wait_for_its_module_and_reach_those_who_import_the_name():
    hook = plus_one("an_engine.platforms:function")
    when_imported(hook.module, lambda: install(hook))
    assert "an_engine" not in sys.modules
    assert importlib.import_module("an_engine").function(1) == 2
