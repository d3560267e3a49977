"""What the user has asked of the plugin, through its environment variables."""

from typing import NamedTuple

from sm12x_plugin import ops
from sm12x_plugin.core import settings


class Options(NamedTuple):
    """The settings that all ranks of a server have to share."""

    force: bool
    # The ops that may run. Without any, only the gates and config rules act.
    ops: tuple[str, ...]
    # The ops that run on our kernels at every batch size, untimed.
    prefer: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    # The lossy format that large all-reduces send, if any.
    all_reduce: tuple[str, ...] = ()
    # A start is to fail if no layer runs on our kernels.
    require: bool = False

    @classmethod
    def from_environment(cls) -> "Options":
        """Read the variables. Raises ValueError for a value that they cannot have."""
        known = tuple(ops.registry())
        allowed = settings.names_in(settings.OPS, known)
        return cls(
            settings.is_on(settings.FORCE),
            known if allowed is None else allowed,
            settings.names_in(settings.PREFER, known) or (),
            settings.disabled(),
            settings.names_in(settings.ALL_REDUCE, ("int8",)) or (),
            settings.is_on(settings.REQUIRE),
        )


def setting_without(op: str) -> str:
    """Return the setting that leaves this op to the engine, beside those left to it already."""
    others = (other for other in Options.from_environment().ops if other != op)
    return f"{settings.OPS}={','.join(others) or 'none'}"
