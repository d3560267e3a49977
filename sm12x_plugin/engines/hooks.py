"""One thing that the plugin adds to an engine, and its hooks. It acts whole or not at all."""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NamedTuple

from sm12x_plugin.core import source
from sm12x_plugin.core.packages import package_folder
from sm12x_plugin.engines.base import Engine


@dataclass(frozen=True)
class Hook:
    """A function of the engine's that the plugin wraps."""

    # "module:function" or "module:Class.method".
    target: str
    # The parameters that `around` relies on, in order, from the first.
    parameters: tuple[str, ...]
    # Called in the target's place, with the original function and then the arguments. One that is
    # named as "module:function" is imported only when its feature first acts.
    around: Callable[..., Any] | str
    reason: str
    # False once the engine has its own fix, or where another hook takes this one's place. It reads
    # the source, as a fork's version number says nothing, and so that doctor can ask it too.
    still_needed: Callable[[], bool] = lambda: True
    # Further parameters that `around` finds by name.
    keywords: tuple[str, ...] = ()
    # Passed to `around` ahead of the original function.
    first: tuple[Any, ...] = ()

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def why_moved(self) -> str | None:
        """Return why the target is not as expected, by the engine's source. Imports nothing."""
        found = source.definition(self.target)
        if not isinstance(found, ast.FunctionDef | ast.AsyncFunctionDef):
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
    """Find the target of a hook whose module has been imported."""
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


@dataclass(frozen=True, eq=False)
class Feature:
    """Hooks that act together, and the names of the engine's that they need."""

    engine: Engine
    name: str
    hooks: tuple[Hook, ...]
    # Names from the engine's compat.py.
    needs: tuple[str, ...] = ()
    # The target of each class of ours, and its base's name in compat.py.
    subclasses: dict[str, str] = field(default_factory=dict)
    builds_on: "Feature | None" = None
    # The op that it serves, if the engine calls that as a function and has no layer for it.
    op: str | None = None

    def why_off(self, reread: bool = True) -> str | None:
        """Return why the feature does not fit the installed engine, for servers and doctor alike.

        Every feature fits a tested release as published, and it takes seconds to read that again.
        """
        if not reread and self.engine.version() in self.engine.tested:
            return None
        engine, needed = self.engine, [hook for hook in self.hooks if hook.still_needed()]
        if not (needed and package_folder(engine.package)):
            return None
        reasons = (
            self.builds_on and self.builds_on.why_off(),
            *(hook.why_moved() for hook in needed),
            *map(engine.why_missing, self.needs),
        )
        classes = (engine.why_not_subclass(*pair) for pair in self.subclasses.items())
        return next(filter(None, reasons), None) or next(filter(None, classes), None)


def features_of(engine: Engine) -> tuple[Feature, ...]:
    """Return all that the plugin adds to an engine."""
    return resolve_name(engine.ours("features:ALL"))
