"""Puts hooks into SGLang, and finds out whether they took: SGLang swallows its plugins' errors."""

import functools
import logging
import sys

from sm12x_plugin.engines import hooks, imports
from sm12x_plugin.engines.hooks import Hook, Link, Site
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.policy.ops import Options

_problems: dict[Hook, str] = {}
# Each target as it was when its hook was handed to SGLang.
_handed_over: dict[Hook, Site] = {}


def register(hook: Hook) -> None:
    """SGLang's registry imports a target's module at once, so it gets only those now loaded."""
    if hook.module in sys.modules:
        _note(hook, hooks.install(hook, attach=_hand_over))
    else:
        imports.when_imported(hook.module, functools.partial(_install, hook))


def report_hooks_that_did_not_take(*expected: Hook) -> None:
    """For once `load_plugins` has returned, with the plugin enabled."""
    for hook in expected:
        if hook in _handed_over and _handed_over[hook].is_unchanged():
            _note(hook, f"SGLang did not apply the hook on {hook.target}")
        elif hook.module not in sys.modules:
            _note(hook, hooks.status(hook).problem)
        if problem := _problems.get(hook):
            message = f"this SGLang version is not supported, as {problem}. Lost: {hook.reason}"
            log_once(logging.WARNING, message)


def _install(hook: Hook) -> None:
    """Directly: no one holds the target yet, and the registry may be what is importing it."""
    _note(hook, hooks.install(hook))
    if Options.if_enabled() is not None:
        report_hooks_that_did_not_take(hook)


def _hand_over(hook: Hook, site: Site, link: Link) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(hook.target.replace(":", "."), link, HookType.AROUND)
    _handed_over[hook] = site


def _note(hook: Hook, problem: str | None) -> None:
    if problem is not None:
        _problems[hook] = problem
