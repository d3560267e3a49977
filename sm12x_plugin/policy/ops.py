"""Which layers the plugin's own kernels take. Each function returns why not, or None."""

from typing import NamedTuple

from sm12x_plugin.common import settings
from sm12x_plugin.common.capability import Capability, dotted, has_fp8, is_sm12x
from sm12x_plugin.common.limits import MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH


class Options(NamedTuple):
    """What the user asked of the plugin."""

    force: bool

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(settings.is_on(settings.FORCE))

    @classmethod
    def if_enabled(cls) -> "Options | None":
        return cls.from_environment() if settings.is_on(settings.PLUGIN) else None


def card_problem(capability: Capability, options: Options) -> str | None:
    card = f"this GPU has capability {dotted(capability)}"
    if not has_fp8(capability):
        return f"{card}, and FP8 needs 8.9"
    if not (is_sm12x(capability) or options.force):
        return f"{card}, not 12.x ({settings.FORCE}=1 overrides this)"
    return None


def moe_size_problem(hidden: int, inner: int, experts: int, top_k: int) -> str | None:
    for what, size, most in (
        ("hidden size", hidden, MAX_WIDTH),
        ("intermediate size", inner, MAX_WIDTH),
        ("expert count", experts, MAX_EXPERTS),
        ("top-k", top_k, MAX_TOP_K),
    ):
        if size > most:
            return f"the {what} of {size} is over the kernel's limit of {most}"
    return None
