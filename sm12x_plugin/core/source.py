"""Reads an engine's source without importing it, which takes tens of seconds and needs a card."""

import ast
import functools
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sm12x_plugin.core.packages import package_folder


class _Found(NamedTuple):
    module: str
    node: ast.AST


def definition(target: str) -> ast.AST | None:
    """Return the node that binds "module:", "module:name" or "module:Class.member"."""
    found = _find(target)
    return found.node if found else None


def has(target: str) -> bool:
    """Return whether the target is defined. A package that is not installed has everything."""
    is_installed = package_folder(_package(target.partition(":")[0])) is not None
    return not is_installed or definition(target) is not None


def members(target: str) -> dict[str, ast.AST]:
    """Return a class's methods and attributes, with those inherited within its own package."""
    found = _find(target)
    return _members(found) if found else {}


def mentions(target: str, code: str) -> bool:
    """Return whether a definition holds this code, as `ast.unparse` spells it."""
    found = definition(target)
    return found is not None and code in ast.unparse(found)


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> tuple[str, ...]:
    named = function.args.posonlyargs + function.args.args + function.args.kwonlyargs
    return tuple(argument.arg for argument in named)


def _find(target: str) -> _Found | None:
    module, _, path = target.partition(":")
    tree = _parse(module)
    return _follow(_Found(module, tree), filter(None, path.split("."))) if tree else None


def _follow(start: _Found, path: Iterable[str]) -> _Found | None:
    found: _Found | None = start
    for name in path:
        if found is None:
            break
        if isinstance(found.node, ast.Module):
            found = _global(found.module, found.node, name)
        else:
            member = _members(found).get(name)
            found = _Found(found.module, member) if member else None
    return found


def _global(module: str, tree: ast.Module, name: str) -> _Found | None:
    """Find a module's name, within its package. A class or function counts even if rebound."""

    def imported(node: ast.stmt, home: str, attribute: str = "") -> _Found | None:
        is_own = _package(home) == _package(module)
        return _find(f"{home}:{attribute}") if is_own else _Found(module, node)

    last_first = reversed(list(_statements(tree.body)))
    for node in sorted(last_first, key=lambda node: isinstance(node, ast.Assign)):
        if name in _names_bound(node):
            return _Found(module, node)
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.asname == name:
                    return imported(node, alias.name)
        elif isinstance(node, ast.ImportFrom):
            home = _absolute(node, module)
            for alias in node.names:
                if (alias.asname or alias.name) == name and home != module:
                    return imported(node, home, alias.name)
                is_own_star = alias.name == "*" and _package(home) == _package(module)
                if is_own_star and (found := _find(f"{home}:{name}")):
                    return found
    return _find(f"{module}.{name}:")


@functools.cache
def _members(found: _Found) -> dict[str, ast.AST]:
    module, node = found
    if not isinstance(node, ast.ClassDef):
        return {}
    result: dict[str, ast.AST] = {}
    for base in reversed(node.bases):
        path = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
        parent = _find(f"{module}:{path}")
        if parent and parent.node is not node:
            result |= _members(parent)
    for inner in ast.walk(node):
        match inner:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                result.setdefault(name, inner)
    return result | {name: inner for inner in node.body for name in _names_bound(inner)}


def _names_bound(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _statements(node.body + node.orelse)
        else:
            yield node


def _absolute(node: ast.ImportFrom, importer: str) -> str:
    file = _file(importer)
    package = importer if file and file.name == "__init__.py" else importer.rpartition(".")[0]
    return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _file(module: str) -> Path | None:
    package, *parts = module.split(".")
    if (folder := package_folder(package)) is None:
        return None
    stem = folder.joinpath(*parts)
    return next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)


@functools.cache
def _parse(module: str) -> ast.Module | None:
    file = _file(module)
    return ast.parse(file.read_bytes()) if file else None
