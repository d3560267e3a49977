"""Reads an engine's source without importing it, which takes tens of seconds and needs a card."""

import ast
import functools
import importlib.util
from pathlib import Path

Definition = ast.FunctionDef | ast.ClassDef


def package_folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def definition(target: str) -> Definition | None:
    """The function or class at "module:name" or "module:Class.method", if it is there."""
    module, _, path = target.partition(":")
    found: Definition | None = None
    scope: list[ast.stmt] = _statements(module)
    for name in path.split("."):
        found = next((node for node in _definitions(scope) if node.name == name), None)
        if found is None:
            home = _imported_from(module, name, scope)
            return definition(f"{home}:{path}") if home else None
        scope = found.body
    return found


def mentions(target: str, code: str) -> bool:
    """Whether the definition holds this code, which is compared as `ast.unparse` spells it."""
    found = definition(target)
    return found is not None and code in ast.unparse(found)


@functools.cache
def _statements(module: str) -> list[ast.stmt]:
    package, *parts = module.split(".")
    if folder := package_folder(package):
        stem = folder.joinpath(*parts)
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                return ast.parse(file.read_bytes()).body
    return []


def _imported_from(package: str, name: str, scope: list[ast.stmt]) -> str | None:
    """The submodule whose name a package exports as its own."""
    for node in scope:
        if not (isinstance(node, ast.ImportFrom) and node.level == 1 and node.module):
            continue
        if any(alias.name == name for alias in node.names):
            return f"{package}.{node.module}"
    return None


def _definitions(scope: list[ast.stmt]) -> list[Definition]:
    """The last comes first: it is the one that a name ends up bound to."""
    return [node for node in reversed(scope) if isinstance(node, Definition)]
