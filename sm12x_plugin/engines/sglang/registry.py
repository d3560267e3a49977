"""Puts hooks into SGLang."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.common import settings
from sm12x_plugin.engines.hooks import Hook, Site
from sm12x_plugin.engines.installer import Installer
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.log import log_once


def _hand_over(hook: Hook, site: Site, around: Callable[..., Any]) -> None:
    """SGLang's registry also reaches those who imported the name. It swallows its errors."""
    compat.HookRegistry.register(hook.target.replace(":", "."), around, compat.HookType.AROUND)


installer = Installer(log_once, lambda: settings.is_on(settings.PLUGIN), _hand_over)
