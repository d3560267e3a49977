"""What must hold of each engine's compat.py, beside a real release."""

import ast
from pathlib import Path

from sm12x_plugin.engines import source


def assert_the_release_keeps_the_contract(compat, features):
    engine = compat.ENGINE
    assert {feature.name: feature.why_off() for feature in features.ALL if feature.why_off()} == {}
    assert [why for why in map(engine.why_missing, engine.names) if why] == []
    assert [name for name in engine.names if not engine.has(name)] == []


def assert_only_listed_names_are_used(compat):
    used, imported = set(), set()
    for file in Path(compat.__file__).parent.glob("*.py"):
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
