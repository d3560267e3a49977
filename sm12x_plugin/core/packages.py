"""Finds installed packages and their versions, without importing them."""

import base64
import contextlib
import functools
import hashlib
import importlib.util
from importlib import metadata
from pathlib import Path

DISTRIBUTIONS = ("torch", "triton", "vllm", "sglang", "flashinfer-python", "flashinfer-cubin")


def version_of(distribution: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def installed_versions(*names: str) -> dict[str, str]:
    """Return the versions of those that are installed, by default among DISTRIBUTIONS."""
    return {name: version for name in names or DISTRIBUTIONS if (version := version_of(name))}


def package_folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    is_package = spec and spec.submodule_search_locations is not None
    return Path(spec.origin).parent if spec and spec.origin and is_package else None


@functools.cache
def digests_of(package: str) -> dict[str, str]:
    """Return the digest of each Python file, in the form that a wheel's record has."""
    folder, found = package_folder(package), {}
    for file in sorted(folder.rglob("*.py")) if folder else ():
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest())
        found[f"{package}{str(file).removeprefix(str(folder))}"] = digest.decode().rstrip("=")
    return found


@functools.cache
def is_unedited(package: str) -> bool:
    """Return whether every Python file of a package is as its wheel had it."""
    recorded = {str(file): file.hash.value for file in metadata.files(package) or () if file.hash}
    return digests_of(package).items() <= recorded.items()
