"""Features and their installer, on an engine of a few lines."""

import importlib
import sys
from importlib import metadata

import pytest

from sm12x_plugin.core import source
from sm12x_plugin.engines.base import Engine, Name, names_in
from sm12x_plugin.engines.hooks import Feature, Hook, locate, wrap
from sm12x_plugin.engines.installer import Installer

PLATFORMS = """
from abc import ABC, abstractmethod

class Base(ABC):
    def __init__(self):
        self.inherited = 1

class Platform(Base):
    def method(self, x):
        return x

    @classmethod
    def on_class(cls, x):
        return x

    @staticmethod
    def static(x):
        return x

class Kernel(Base):
    @abstractmethod
    def apply(self, x): ...

class Fits(Kernel):
    def apply(self, x): ...

class Outdated(Kernel):
    def apply(self): ...

class Lacking: ...

def function(x):
    return x
"""
NAMES = {
    **names_in("an_engine", "Kernel", "gone", Platform="static inherited"),
    "Changed": Name("an_engine:Platform", "novel"),
    "renamed": Name("an_engine:renamed", formerly="an_engine:function"),
}


@pytest.fixture(autouse=True)
def _an_engine_on_disk(tmp_path, monkeypatch):
    (tmp_path / "an_engine").mkdir()
    (tmp_path / "an_engine/platforms.py").write_text(PLATFORMS)
    (tmp_path / "an_engine/__init__.py").write_text("from .platforms import *\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(metadata, "version", lambda name: "2.0.post1")
    monkeypatch.setattr(metadata, "files", lambda name: [])
    source._parse.cache_clear()
    yield
    for name in ("an_engine", "an_engine.platforms"):
        sys.modules.pop(name, None)


@pytest.fixture
def engine():
    return importlib.import_module("an_engine")


def plus_one(target="an_engine:function", parameters=(), **more):
    return Hook(target, parameters, lambda original, *args: original(*args) + 1, "a reason", **more)


def feature(*hooks, name="it", **more):
    return Feature(Engine("An engine", "an_engine", ("1.0", "2.0"), NAMES), name, hooks, **more)


def install(*features, enabled=True, **more):
    """Returns the lines that go to the log."""
    lines = []
    installer = Installer(lambda level, line: lines.append(line), lambda: enabled, **more)
    for each in (*features, *features):
        installer.install(each)
    return lines


def test_every_kind_of_target_is_wrapped_once(engine):
    names = ["function", "Platform.method", "Platform.on_class", "Platform.static"]
    hooks = [plus_one(f"an_engine:{name}") for name in names]
    lines = install(feature(*hooks, needs=("Platform", "renamed")))
    platform = engine.Platform()
    calls = [engine.function, platform.method, engine.Platform.on_class, platform.static]
    assert [call(1) for call in calls] == [2, 2, 2, 2] and lines == []


def test_until_the_plugin_is_enabled_no_source_is_read(engine):
    hook = plus_one(still_needed=lambda: source.mentions("an_engine:function", "x"))
    install(feature(hook, needs=("Platform",)), enabled=False)
    assert engine.function(1) == 1 and source._parse.cache_info().misses == 0


def subclass(name):
    return dict(subclasses={f"an_engine:{name}": "Kernel"})


@pytest.mark.parametrize(
    ("hooks", "more", "reason"),
    [
        ([plus_one("an_engine.gone:function")], {}, "an_engine.gone:function has moved"),
        ([plus_one("an_engine:Platform.gone")], {}, "an_engine:Platform.gone has moved"),
        ([plus_one("an_engine:Platform.static", ("y",))], {}, "takes ('x',), not ('y',)"),
        ([plus_one("an_engine:Platform.static", keywords=("y",))], {}, "no longer takes y"),
        ([], dict(needs=("gone",)), "an_engine:gone has moved"),
        ([], dict(needs=("Changed",)), "an_engine:Platform has no novel"),
        ([], subclass("Outdated"), "Kernel.apply now takes (self, x)"),
        ([], subclass("Lacking"), "Kernel now has the abstract method apply"),
        (
            [],
            dict(builds_on=feature(plus_one("an_engine:gone"), name="base")),
            "an_engine:gone has moved",
        ),
    ],
)
def test_one_fault_keeps_the_whole_feature_off_and_the_log_says_so(engine, hooks, more, reason):
    broken = feature(plus_one(), *hooks, **more)
    lines = install(broken)
    assert engine.function(1) == engine.function(1) == 1
    assert reason in broken.why_off()
    assert lines[-1] == f"this feature is off: it, because {broken.why_off()}"
    assert len(lines) == 1 + ("builds_on" in more)


def test_a_subclass_that_fits_passes():
    assert feature(plus_one(), **subclass("Fits")).why_off() is None


def test_a_hook_that_the_engine_swallowed_turns_its_feature_off(engine):
    def all_but_static(hook, around):
        if not hook.target.endswith("static"):
            wrap(locate(hook), around)

    whole = feature(plus_one(), plus_one("an_engine:Platform.static"))
    lines = install(whole, attach_to_loaded=all_but_static)
    assert engine.function(1) == 1 and "Platform.static did not take" in lines[0]


def test_a_hook_that_this_release_does_not_need_stays_out(engine):
    why = dict(still_needed=lambda: False)
    lines = install(feature(plus_one(**why), plus_one("an_engine:gone", **why)))
    assert engine.function(1) == 1 and lines == []


def test_a_bug_in_a_hook_is_not_hidden(engine):
    install(feature(Hook("an_engine:function", (), lambda original, x: x.gone, "")))
    with pytest.raises(AttributeError, match="gone"):
        engine.function(1)


def test_status_and_probes_import_nothing():
    assert feature(plus_one("an_engine:Platform.on_class", ("cls", "x"))).why_off() is None
    assert source.mentions("an_engine.platforms:Platform", "def static(x)")
    assert not source.mentions("an_engine.platforms:function", "def static(x)")
    assert "an_engine" not in sys.modules


def test_a_name_is_loaded_from_where_this_release_has_it(engine):
    assert feature().engine.load("renamed") is engine.function


def test_a_hook_can_wait_for_its_module_and_reach_those_who_import_the_name():
    install(feature(plus_one("an_engine.platforms:function")))
    assert "an_engine" not in sys.modules
    assert importlib.import_module("an_engine").function(1) == 2
