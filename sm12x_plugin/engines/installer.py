"""Puts features into a running engine.

An engine loads its plugins before it parses flags. So every hook goes in, and passes calls
through until the plugin is enabled. Only then is the engine's source read.
"""

import functools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from sm12x_plugin.core.imports import when_imported
from sm12x_plugin.core.text import Log
from sm12x_plugin.engines.hooks import Feature, Hook, Site, locate, wrap


@dataclass
class Installer:
    """Installs hooks, and lets each act only while its whole feature does."""

    log: Log
    is_enabled: Callable[[], bool]
    # For a module that is loaded already, and so may have handed its functions to others.
    attach_to_loaded: Callable[[Hook, Callable[..., Any]], None] | None = None
    features: list[Feature] = field(default_factory=list)
    # Each hook's target as it was found, or None if it was not.
    _sites: dict[Hook, Site | None] = field(default_factory=dict)
    # By the features' names and the hooks' targets, as torch.compile traces through some hooks.
    _acting: dict[str, tuple[str, ...]] = field(default_factory=dict)
    _off: dict[str, str] = field(default_factory=dict)
    _handlers: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def install(self, feature: Feature, *, always: bool = False) -> None:
        """Install a feature's hooks, once. With `always` they act before the plugin is enabled."""
        if feature in self.features:
            return
        self.features.append(feature)
        for hook in feature.hooks:
            around: Any = hook.around if always else functools.partial(self._call, feature, hook)
            put = functools.partial(self._put, feature, hook, around, hook.module in sys.modules)
            when_imported(hook.module, put)

    def why_off(self, feature: Feature) -> str | None:
        """Return why a feature does not fit or a hook of its did not take, and log that once."""
        if feature.name not in self._acting:
            needed = tuple(hook for hook in feature.hooks if hook.still_needed())
            missed = (hook for hook in needed if hook in self._sites and not self._took(hook))
            reasons = (f"the hook on {hook.target} did not take" for hook in missed)
            base = feature.builds_on and self.why_off(feature.builds_on)
            unfit = feature.why_off(reread=not feature.engine.is_as_tested())
            if reason := unfit or base or next(reasons, None):
                self._off[feature.name] = reason
                self.log(logging.WARNING, f"this feature is off: {feature.name}, because {reason}")
            self._acting[feature.name] = () if reason else tuple(hook.target for hook in needed)
        return self._off.get(feature.name)

    def acts(self, feature: Feature, hook: Hook) -> bool:
        """Return whether a call of the hook's target now goes to the plugin."""
        is_on = self.is_enabled() and not self.why_off(feature)
        return is_on and hook.target in self._acting[feature.name]

    def report(self) -> None:
        """Log every feature that is off. A hook whose module has gone would never be called."""
        for feature in self.features:
            self.why_off(feature)

    def _put(
        self, feature: Feature, hook: Hook, around: Callable[..., Any], was_loaded: bool
    ) -> None:
        self._sites[hook] = site = locate(hook)
        if site is None:
            self._acting.pop(feature.name, None)
        elif was_loaded and self.attach_to_loaded:
            self.attach_to_loaded(hook, around)
        else:
            wrap(site, around)

    def _took(self, hook: Hook) -> bool:
        site = self._sites[hook]
        return site is not None and not site.is_unchanged()

    def _call(
        self, feature: Feature, hook: Hook, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.acts(feature, hook):
            return original(*args, **kwargs)
        if isinstance(around := hook.around, str):
            if around not in self._handlers:  # All at once, as a later one's call may be traced.
                named = (each.around for each in feature.hooks if isinstance(each.around, str))
                self._handlers |= {name: resolve_name(name) for name in named}
            around = self._handlers[around]
        return around(*hook.first, original, *args, **kwargs)
