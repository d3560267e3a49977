"""Replacements for an engine's functions, kept as data so that they can be listed and undone."""

import ast
import enum
import functools
import inspect
import pkgutil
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

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


class State(enum.StrEnum):
    ACTIVE = "active"
    RETIRED = "retired"
    MOVED = "moved"


class Status(NamedTuple):
    state: State
    problem: str | None = None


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


class TargetMovedError(Exception):
    pass


class Link:
    """A hook's place in a chain of wrappers, which it cannot leave once others hold it."""

    def __init__(self, hook: Hook) -> None:
        self.around, self.live = hook.around, True
        self.restore: Callable[[], None] = lambda: None

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.around(original, *args, **kwargs) if self.live else original(*args, **kwargs)


_links: dict[Hook, Link] = {}


def status(hook: Hook) -> Status:
    """What the installed engine's source says of a hook. Imports nothing."""
    if not hook.still_needed():
        return Status(State.RETIRED)
    found = source.definition(hook.target)
    if not isinstance(found, ast.FunctionDef):
        return Status(State.MOVED, f"{hook.target} has moved")
    names = tuple(argument.arg for argument in found.args.posonlyargs + found.args.args)
    problem = _signature_problem(hook, names)
    return Status(State.MOVED if problem else State.ACTIVE, problem)


def first_problem(*hooks: Hook) -> str | None:
    """For a forecast, in which an engine that is not installed has none."""
    present = (hook for hook in hooks if source.package_folder(hook.module.partition(".")[0]))
    return next(filter(None, (status(hook).problem for hook in present)), None)


def install(*hooks: Hook, attach: Callable[[Hook, Site, Link], None] | None = None) -> str | None:
    """Install all of the hooks still needed, or else none and return why.

    Installing twice changes nothing. `attach` is for an engine that does the wrapping itself.
    """
    try:
        sites = {hook: locate(hook) for hook in hooks if hook not in _links and hook.still_needed()}
    except TargetMovedError as error:
        return str(error)
    for hook, site in sites.items():
        _links[hook] = Link(hook)
        (attach or _wrap)(hook, site, _links[hook])
    return None


def undo(*hooks: Hook) -> None:
    for hook in hooks:
        if link := _links.pop(hook, None):
            link.live = False
            link.restore()


def locate(hook: Hook) -> Site:
    holder, _, name = hook.target.partition(":")[2].rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{hook.module}:{holder}")
        site = Site(owner, name, inspect.getattr_static(owner, name))
        names = tuple(inspect.signature(site.function).parameters)
    except Exception as error:  # A hook must not stop an engine that would have run.
        raise TargetMovedError(f"{hook.target} has moved ({error})") from error
    if problem := _signature_problem(hook, names):
        raise TargetMovedError(problem)
    return site


def _signature_problem(hook: Hook, names: tuple[str, ...]) -> str | None:
    if names[: len(hook.parameters)] == hook.parameters:
        return None
    return f"{hook.target} takes {names}, not {hook.parameters}"


def _wrap(hook: Hook, site: Site, link: Link) -> None:
    original = site.function

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return link(original, *args, **kwargs)

    plain = site.descriptor is original
    wrapped = site._replace(descriptor=wrapper if plain else type(site.descriptor)(wrapper))
    setattr(site.owner, site.name, wrapped.descriptor)

    def restore() -> None:
        if wrapped.is_unchanged():
            setattr(site.owner, site.name, site.descriptor)

    link.restore = restore
