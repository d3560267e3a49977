"""Puts features into a running engine.

An engine loads its plugins before it parses flags. So every hook goes in, and passes calls
through until the plugin is enabled. Only then is the engine's source read.
"""

import functools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sm12x_plugin.engines import hooks, imports
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.hooks import Hook, Site
from sm12x_plugin.engines.log import Log

Attach = Callable[[Hook, Site, Callable[..., Any]], None]


def wrap_directly(hook: Hook, site: Site, around: Callable[..., Any]) -> None:
    hooks.wrap(site, around)


@dataclass
class Installer:
    log: Log
    is_enabled: Callable[[], bool]
    # For a module that is loaded already, and so may have handed its functions to others.
    attach_to_loaded: Attach = wrap_directly
    features: list[Feature] = field(default_factory=list)
    # Each hook's target as it was found, or None if it was not.
    _sites: dict[Hook, Site | None] = field(default_factory=dict)
    # By the features' names and the hooks' targets, as torch.compile traces through some hooks.
    _acting: dict[str, tuple[str, ...]] = field(default_factory=dict)
    _off: dict[str, str] = field(default_factory=dict)

    def install(self, feature: Feature, *, always: bool = False) -> None:
        """`always` is for the feature that enables the plugin. Installing twice changes nothing."""
        if feature in self.features:
            return
        self.features.append(feature)
        for hook in feature.hooks:
            around = hook.around if always else functools.partial(self._call, feature, hook)
            attach = self.attach_to_loaded if hook.module in sys.modules else wrap_directly
            put = functools.partial(self._put, feature, hook, around, attach)
            imports.when_imported(hook.module, put)

    def why_off(self, feature: Feature) -> str | None:
        """The feature's own reason, or else that a hook did not take. The log gets it once."""
        if feature.name not in self._acting:
            needed = tuple(hook for hook in feature.hooks if hook.still_needed())
            missed = (hook for hook in needed if hook in self._sites and not self._took(hook))
            reasons = (f"the hook on {hook.target} did not take" for hook in missed)
            base = feature.builds_on and self.why_off(feature.builds_on)
            if reason := feature.why_off() or base or next(reasons, None):
                self._off[feature.name] = reason
                self.log(logging.WARNING, f"this feature is off: {feature.name}, because {reason}")
            self._acting[feature.name] = () if reason else tuple(hook.target for hook in needed)
        return self._off.get(feature.name)

    def report(self) -> None:
        """A hook whose module has gone is never called, so nothing else would speak of it."""
        for feature in self.features:
            self.why_off(feature)

    def _put(
        self, feature: Feature, hook: Hook, around: Callable[..., Any], attach: Attach
    ) -> None:
        self._sites[hook] = site = hooks.locate(hook)
        if site is None:
            self._acting.pop(feature.name, None)
        else:
            attach(hook, site, around)

    def _took(self, hook: Hook) -> bool:
        site = self._sites[hook]
        return site is not None and not site.is_unchanged()

    def _call(
        self, feature: Feature, hook: Hook, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_on = self.is_enabled() and not self.why_off(feature)
        if is_on and hook.target in self._acting[feature.name]:
            return hook.around(original, *args, **kwargs)
        return original(*args, **kwargs)
