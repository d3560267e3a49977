"""Replacements for an engine's functions, kept as data so that they can be listed and checked."""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sm12x_plugin.engines import source


@dataclass(frozen=True)
class Hook:
    # "module:function" or "module:Class.method".
    target: str
    # The parameters that `around` relies on, in order, from the first.
    parameters: tuple[str, ...]
    # Called in the target's place, with the original function and then the arguments.
    around: Callable[..., Any]
    reason: str
    # False once the engine has its own fix. Reads source, so that doctor can ask it too.
    still_needed: Callable[[], bool] = lambda: True
    # Further parameters that `around` finds by name.
    keywords: tuple[str, ...] = ()
    # A version specifier, for a hook that another replaces in other releases.
    releases: str = ""
    # It passes our kernel off as one of the engine's backends, whose duties no list can foresee.
    borrows_name: bool = False

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def why_moved(self) -> str | None:
        """By the installed engine's source. Imports nothing."""
        found = source.definition(self.target)
        if not isinstance(found, ast.FunctionDef):
            return f"{self.target} has moved"
        names = source.parameters(found)
        if names[: len(self.parameters)] != self.parameters:
            return f"{self.target} takes {names}, not {self.parameters}"
        gone = next((name for name in self.keywords if name not in names), None)
        return gone and f"{self.target} no longer takes {gone}"


class Site(NamedTuple):
    """A target as it is in the running engine."""

    owner: Any
    name: str
    # Static and class methods must go back as what they were.
    descriptor: Any

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(self.descriptor, "__func__", self.descriptor)

    def is_unchanged(self) -> bool:
        return inspect.getattr_static(self.owner, self.name) is self.descriptor


def locate(hook: Hook) -> Site | None:
    """For a hook whose module has been imported."""
    *holders, name = hook.target.partition(":")[2].split(".")
    owner: Any = sys.modules[hook.module]
    for holder in holders:
        owner = getattr(owner, holder, None)
    descriptor = inspect.getattr_static(owner, name, None)
    return None if descriptor is None else Site(owner, name, descriptor)


def wrap(site: Site, around: Callable[..., Any]) -> None:
    original = site.function

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    plain = site.descriptor is original
    setattr(site.owner, site.name, wrapper if plain else type(site.descriptor)(wrapper))
