"""Replacements for an engine's functions, kept as data so that a moved target is reported."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MARK = "__sm12x_hook__"


@dataclass(frozen=True)
class Hook:
    # "module:function" or "module:Class.method".
    target: str
    # The parameters that `around` relies on, in order, from the first.
    parameters: tuple[str, ...]
    # Called in the target's place, with the original function and then the arguments.
    around: Callable[..., Any]


def install(*hooks: Hook) -> str | None:
    """Install all of the hooks, or else none and return why. Installing twice changes nothing."""
    found = []
    for hook in hooks:
        module, _, path = hook.target.partition(":")
        holder, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{holder}")
            # Static and class methods must go back as what they were.
            descriptor = inspect.getattr_static(owner, name)
        except Exception as error:  # A hook must not stop an engine that would have run.
            return f"{hook.target} has moved ({error})"
        original = getattr(descriptor, "__func__", descriptor)
        parameters = tuple(inspect.signature(original).parameters)
        if parameters[: len(hook.parameters)] != hook.parameters:
            return f"{hook.target} takes {parameters}, not {hook.parameters}"
        if not hasattr(original, _MARK):
            wrapper = _wrap(original, hook.around)
            found.append(
                (owner, name, wrapper if descriptor is original else type(descriptor)(wrapper))
            )
    for owner, name, replacement in found:
        setattr(owner, name, replacement)
    return None


def _wrap(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(wrapper, _MARK, True)
    return wrapper
