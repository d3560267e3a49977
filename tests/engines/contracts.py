"""What must hold of each engine's compat.py, beside a real release."""

import ast
from importlib import metadata
from pathlib import Path

from sm12x_plugin.core import source

# A nightly, a later release, a build without tags, and a fork whose number is none.
UNSEEN_VERSIONS = "0.36.1rc1.dev5", "2.37.0", "0.1.dev20904+g179dd0fa9", "my-fork"


def assert_the_release_keeps_the_contract(compat, features):
    engine = compat.ENGINE
    assert {feature.name: feature.why_off() for feature in features.ALL if feature.why_off()} == {}
    # An older release may lack the names that only a feature for newer ones needs.
    retired = [f for f in features.ALL if f.hooks and not any(h.still_needed() for h in f.hooks)]
    live = {name for feature in features.ALL if feature not in retired for name in feature.needs}
    names = engine.names.keys() - ({name for f in retired for name in f.needs} - live)
    assert [why for why in map(engine.why_missing, names) if why] == []
    assert [name for name in names if not engine.has(name)] == []


def assert_only_listed_names_are_used(compat):
    used, imported = set(), set()
    for file in Path(compat.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Attribute(value=ast.Name(id="compat"), attr=name):
                    used.add(name)
                case ast.ImportFrom(module=module) | ast.alias(name=module):
                    imported.add(module.partition(".")[0])
    assert used - compat.ENGINE.names.keys() - vars(compat).keys() == set()
    assert compat.ENGINE.package not in imported


def files_parsed():
    return source._parse.cache_info().misses


def as_version(engine, version, monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: version if n == engine.package else real(n))


def assert_it_turns_nothing_off(compat, features, version, monkeypatch):
    def acting():
        on = (feature for feature in features.ALL if not feature.why_off())
        return [hook.target for feature in on for hook in feature.hooks if hook.still_needed()]

    as_released = acting()
    as_version(compat.ENGINE, version, monkeypatch)
    assert acting() == as_released and not compat.ENGINE.is_as_tested()
