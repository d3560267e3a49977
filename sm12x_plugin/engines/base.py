"""Describes an installed engine: the names that we rely on, and its kernels for each op."""

import ast
import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core import source
from sm12x_plugin.core.formats import Layout, WeightFormat
from sm12x_plugin.core.packages import is_unedited, version_of
from sm12x_plugin.core.spec import Spec, format_of
from sm12x_plugin.core.text import Log, once_a_process
from sm12x_plugin.policy.decide import Baseline

if TYPE_CHECKING:
    from sm12x_plugin.autotune.jobs import Loaded
    from sm12x_plugin.autotune.server import Server


class Name(NamedTuple):
    """A module, class, function or constant of the engine's."""

    # "module:name", or "module:" for the module itself.
    target: str
    # The attributes of it that we use, with spaces between.
    members: str = ""
    # Its target in older releases.
    formerly: str | None = None

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target, self.formerly) if self.formerly else (self.target,)


def names_in(module: str, *plain: str, **with_members: str) -> dict[str, Name]:
    members = dict.fromkeys(plain, "") | with_members
    return {name: Name(f"{module}:{name}", used) for name, used in members.items()}


def always(spec: Any) -> bool:
    return True


class Backend(NamedTuple):
    """A row in an engine's table of baselines: one of its kernels for some of an op's formats."""

    op: str
    # Each is a format's `family`, with spaces between. An op without formats has "unquantized".
    formats: str
    # As the engine's flag for the op spells it.
    name: str
    # How it keeps the weights, if our kernels can read that.
    layout: Layout | None = None
    # Says whether the engine would choose it for a layer, if no earlier row ran. Without this,
    # only a user chooses it, and only bench times it.
    is_default: Callable[[Any], bool] | None = None
    # The kernel's class, where the plugin hooks it to share or replace it.
    kernel: str = ""


@dataclass(frozen=True, eq=False)
class Engine:
    """vLLM or SGLang, as far as it can be known without importing it."""

    title: str
    package: str
    # Oldest first.
    tested: tuple[str, ...]
    names: Mapping[str, Name]
    # Its kernels, each by a part of the name of its class or backend. The first that fits counts.
    kernels: Mapping[str, Baseline] = field(default_factory=dict)
    backends: Sequence[Backend] = ()
    # Gives the format in which it keeps a model's dense layers.
    dense_as_loaded: Callable[[Model, WeightFormat], WeightFormat] = lambda model, format: format
    # It may serve a shared expert as one more routed expert.
    fuses_shared_expert: bool = False
    _homes: dict[str, tuple[Any, str]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (self.ours("compat:ENGINE"),)

    def ours(self, target: str) -> str:
        """Return the full name of "module:name" in the plugin's folder for this engine."""
        return f"{__package__}.{self.package}.{target}"

    @functools.cached_property
    def log(self) -> Log:
        """The plugin's log. An engine configures only the loggers under its own name."""
        return once_a_process(f"{self.package}.sm12x_plugin")

    @functools.cached_property
    def server(self) -> "Server":
        """This process, as one of the engine's."""
        return resolve_name(self.ours("server:SERVER"))

    def version(self) -> str | None:
        return version_of(self.package)

    def is_tested(self, version: str) -> bool:
        """Return whether a version has a tested release's code. A pre-release has not."""
        parsed = _parsed(version)
        return bool(parsed and not parsed.is_prerelease and parsed.base_version in self.tested)

    def is_as_tested(self) -> bool:
        """Return whether the engine is a tested release, with its source as it was installed."""
        return self.is_tested(self.version() or "") and is_unedited(self.package)

    def is_among(self, releases: str) -> bool:
        """Return whether the version meets a specifier. Prefer asking the source, where that tells.

        A build without a tag is numbered like 0.1.dev5. It counts as the newest release, as does an
        engine that is not installed.
        """
        version = _parsed(self.version() or "")
        if version is None or (version.is_devrelease and version < Version(self.tested[0])):
            version = Version(self.tested[-1])
        return version.base_version in SpecifierSet(releases)

    def backends_for(self, spec: Spec) -> list[Backend]:
        """Return the engine's backends for a layer. Its defaults are in order of preference."""
        family = format_of(spec).family
        return [row for row in self.backends if row.op == spec.op and family in row.formats.split()]

    def defaults_for(self, spec: Spec) -> list[str]:
        """Return the backends of which the first that runs gets a layer without the plugin."""
        rows = self.backends_for(spec)
        return [row.name for row in rows if row.is_default and row.is_default(spec)]

    def identify(self, kernel: str | None, backend: str, **known: Any) -> Baseline:
        """Return the baseline for a class or backend of this name, with weights of its own."""
        name = (kernel or "").lower().replace("_", "")
        found = (baseline for part, baseline in self.kernels.items() if part in name)
        known = dict(engine=self.package, backend=backend, release=self.version() or "") | known
        return next(found, Baseline(kernel))._replace(**known)

    def baseline(self, op: str, family: str, backend: str) -> Baseline:
        """Return the baseline in a row of the table."""
        rows = (row for row in self.backends if (row.op, row.name) == (op, backend))
        (layout,) = (row.layout for row in rows if family in row.formats.split())
        return self.identify(backend, backend, layout=layout)

    def baseline_of(self, spec: Spec, backend: str, kernel: str) -> Baseline:
        """Return the baseline that a backend has given. With "auto", only its kernel tells."""
        found = self.identify(kernel if backend == "auto" else backend, backend)
        rows = self.backends_for(spec)
        alike = (row for row in rows if self.identify(row.name, row.name).name == found.name)
        return found._replace(layout=next((row.layout for row in alike), None))

    def load_layer(
        self, spec: Spec, copies: Sequence[Any], backend: str, producer: str = ""
    ) -> "list[Loaded]":
        """Load each copy of an op's weights into a layer of the engine's, outside a server.

        `producer` is the checkpoint's, if it is not to be the usual one for the format.
        """
        return resolve_name(self.ours("standalone:load"))(spec, copies, backend, producer)

    def load(self, name: str) -> Any:
        """Import one of `names`. The value is not kept, as hooks replace some."""
        if name not in self._homes:
            if name not in self.names:
                raise AttributeError(f"{name} is not among the names that we use of {self.title}")
            known = self.names[name]
            target = (known.formerly and self.target_of(name)) or known.target
            module, _, attribute = target.partition(":")
            self._homes[name] = importlib.import_module(module), attribute
        home, attribute = self._homes[name]
        return getattr(home, attribute) if attribute else home

    def has(self, name: str) -> bool:
        """Return whether a name can be imported, in a process that is not to read the source."""
        try:
            self.load(name)
        except (ImportError, AttributeError):
            return False
        return True

    def target_of(self, name: str) -> str | None:
        """Return where the installed release has one of `names`, or None."""
        return next(filter(source.definition, self.names[name].targets), None)

    def why_missing(self, name: str) -> str | None:
        if (target := self.target_of(name)) is None:
            return f"{self.names[name].target.rstrip(':')} has moved"
        for member in self.names[name].members.split():
            if source.definition(f"{target}.{member}") is None:
                return f"{target.rstrip(':')} has no {member}"
        return None

    def why_not_subclass(self, ours: str, base: str) -> str | None:
        """Return which method our class, at this target, no longer has as its base wants it."""
        mine = source.members(ours)
        for name, expected in source.members(self.target_of(base) or "").items():
            if not isinstance(expected, ast.FunctionDef):
                continue
            method, wanted = mine.get(name), source.parameters(expected)
            if method is None and "abstractmethod" in map(_last_word, expected.decorator_list):
                return f"{base} now has the abstract method {name}"
            if isinstance(method, ast.FunctionDef) and source.parameters(method) != wanted:
                return f"{base}.{name} now takes ({', '.join(wanted)})"
        return None


def _parsed(version: str) -> Version | None:
    with contextlib.suppress(InvalidVersion):
        return Version(version)
    return None


def _last_word(expression: ast.expr) -> str:
    return ast.unparse(expression).rpartition(".")[2]
