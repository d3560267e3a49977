"""What the plugin relies on in an engine, as data. Each engine's compat.py fills it in."""

import ast
import base64
import contextlib
import functools
import hashlib
import importlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from sm12x_plugin.engines import source
from sm12x_plugin.policy.select import Baseline

Log = Callable[[int, str], None]

DISTRIBUTIONS = ("torch", "triton", "vllm", "sglang", "flashinfer-python", "flashinfer-cubin")


def version_of(distribution: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def installed_versions(*names: str) -> dict[str, str]:
    """Return the versions of those that are installed, by default among DISTRIBUTIONS."""
    return {name: version for name in names or DISTRIBUTIONS if (version := version_of(name))}


def once_a_process(logger_name: str) -> Log:
    """The engines' own helpers speak for the first rank alone, and ranks can differ."""
    logger = logging.getLogger(logger_name)

    @functools.cache
    def log_once(level: int, message: str) -> None:
        logger.log(level, "sm12x: %s", message, stacklevel=2)

    return log_once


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


@dataclass(frozen=True, eq=False)
class Engine:
    title: str
    package: str
    # Oldest first.
    tested: tuple[str, ...]
    names: Mapping[str, Name]
    # Its kernels, each by a part of the name of its class or backend. The first that fits counts.
    kernels: Mapping[str, Baseline] = field(default_factory=dict)
    _homes: dict[str, tuple[Any, str]] = field(default_factory=dict)

    def version(self) -> str | None:
        return version_of(self.package)

    def is_tested(self, version: str) -> bool:
        """A post-release or a build for another CUDA has the same code. A pre-release has not."""
        parsed = _parsed(version)
        return bool(parsed and not parsed.is_prerelease and parsed.base_version in self.tested)

    def is_as_tested(self) -> bool:
        """Return whether the engine is a tested release, with its source as it was installed."""
        return self.is_tested(self.version() or "") and _is_unedited(self.package)

    def digests(self) -> dict[str, str]:
        """Return the digest of each of the engine's Python files, by its path."""
        return _digests(self.package)

    def is_among(self, releases: str) -> bool:
        """Return whether the version meets a specifier. Prefer asking the source, where that tells.

        A build without a tag is numbered like 0.1.dev5. It counts as the newest release, as does an
        engine that is not installed.
        """
        version = _parsed(self.version() or "")
        if version is None or (version.is_devrelease and version < Version(self.tested[0])):
            version = Version(self.tested[-1])
        return version.base_version in SpecifierSet(releases)

    def baseline(self, kernel: str | None, backend: str, **known: Any) -> Baseline:
        name = (kernel or "").lower().replace("_", "")
        found = (baseline for part, baseline in self.kernels.items() if part in name)
        where: dict[str, Any] = dict(
            engine=self.package, backend=backend, release=self.version() or ""
        )
        return next(found, Baseline(kernel))._replace(**where | known)

    def sharing(self, backend: str) -> Baseline:
        """A backend whose kernel reads a layer's weights as ours does."""
        return self.baseline(backend, backend, same_weights=True)

    def load(self, name: str) -> Any:
        """Imports it on first use. The value is not kept, as hooks replace some."""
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
        """By importing it, for a process that is not to read the engine's source."""
        try:
            self.load(name)
        except (ImportError, AttributeError):
            return False
        return True

    def target_of(self, name: str) -> str | None:
        """Where the installed release has it."""
        return next(filter(source.definition, self.names[name].targets), None)

    def why_missing(self, name: str) -> str | None:
        if (target := self.target_of(name)) is None:
            return f"{self.names[name].target.rstrip(':')} has moved"
        for member in self.names[name].members.split():
            if source.definition(f"{target}.{member}") is None:
                return f"{target.rstrip(':')} has no {member}"
        return None

    def why_not_subclass(self, ours: str, base: str) -> str | None:
        """Whether our class, at this target, still has every method as the base class wants it."""
        mine = source.members(ours)
        for name, theirs in source.members(self.target_of(base) or "").items():
            if not isinstance(theirs, ast.FunctionDef):
                continue
            method, wanted = mine.get(name), source.parameters(theirs)
            if method is None and "abstractmethod" in map(_last_word, theirs.decorator_list):
                return f"{base} now has the abstract method {name}"
            if isinstance(method, ast.FunctionDef) and source.parameters(method) != wanted:
                return f"{base}.{name} now takes ({', '.join(wanted)})"
        return None


def _parsed(version: str) -> Version | None:
    with contextlib.suppress(InvalidVersion):
        return Version(version)
    return None


@functools.cache
def _digests(package: str) -> dict[str, str]:
    """In the form that a wheel's record has them."""
    folder, found = source.package_folder(package), {}
    for file in sorted(folder.rglob("*.py")) if folder else ():
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest())
        found[f"{package}{str(file).removeprefix(str(folder))}"] = digest.decode().rstrip("=")
    return found


@functools.cache
def _is_unedited(package: str) -> bool:
    recorded = {str(file): file.hash.value for file in metadata.files(package) or () if file.hash}
    return _digests(package).items() <= recorded.items()


def _last_word(expression: ast.expr) -> str:
    return ast.unparse(expression).rpartition(".")[2]
