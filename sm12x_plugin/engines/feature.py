"""One thing that the plugin adds to an engine. It acts whole or not at all."""

import enum
from dataclasses import dataclass, field

from sm12x_plugin.engines import source
from sm12x_plugin.engines.contract import Engine
from sm12x_plugin.engines.hooks import Hook


class State(enum.StrEnum):
    ACTIVE = "active"
    RETIRED = "retired"
    MOVED = "moved"


@dataclass(frozen=True, eq=False)
class Feature:
    engine: Engine
    name: str
    all_hooks: tuple[Hook, ...]
    # Names from the engine's compat.py.
    needs: tuple[str, ...] = ()
    # The target of each class of ours, and its base's name in compat.py.
    subclasses: dict[str, str] = field(default_factory=dict)
    builds_on: "Feature | None" = None

    @property
    def hooks(self) -> list[Hook]:
        return [hook for hook in self.all_hooks if self.engine.is_among(hook.releases)]

    def why_off(self) -> str | None:
        """Both the server and doctor go by this. An engine that is not installed has no reason."""
        engine, needed = self.engine, [hook for hook in self.hooks if hook.still_needed()]
        if not (needed and source.package_folder(engine.package)):
            return None
        borrows = any(hook.borrows_name for hook in needed)
        if borrows and (version := engine.version()) and not engine.is_tested(version):
            return (
                f"it takes the place of a backend of {engine.title}'s, and {version} has not been "
                f"tested (the newest that has is {engine.tested[-1]})"
            )
        reasons = (
            self.builds_on and self.builds_on.why_off(),
            *(hook.why_moved() for hook in needed),
            *map(engine.why_missing, self.needs),
        )
        classes = (engine.why_not_subclass(*pair) for pair in self.subclasses.items())
        return next(filter(None, reasons), None) or next(filter(None, classes), None)
