"""Finds installed packages and their versions, without importing them."""

import contextlib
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
