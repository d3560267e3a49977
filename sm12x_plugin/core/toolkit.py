"""Lets DeepGEMM and FlashInfer compile with the CUDA toolkit that pip installed.

They look for one by CUDA_HOME, and want it laid out as NVIDIA's installer does it. The wheels
have no lib64 and no unversioned libraries, so a folder of links stands in for that layout.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from sm12x_plugin.core import cache, settings
from sm12x_plugin.core.packages import package_folder
from sm12x_plugin.core.text import Log

Release = tuple[int, int]

# DeepGEMM's minimum, and the first nvcc that knows sm_121.
OLDEST = (12, 9)
_DEFAULT_HOME = Path("/usr/local/cuda")
_FOLDER = "pip-cuda"
# Where the GPU shares the memory, nvcc may run this many times at once. Each run takes several GiB.
UNIFIED_COMPILE_JOBS = 2
RUNTIME = "nvidia-cuda-runtime"
# CUDA's C++ headers refuse a compiler of another release than the runtime's.
_COMPILER = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt")
_HEADERS = "nvidia-cuda-cccl"
# Only some of FlashInfer's modules include its headers.
_RANDOM = "nvidia-curand"
# A linker script. The wheels have no stub of the driver's library, and the driver has no link.
_LIBCUDA = 'SEARCH_DIR("/usr/lib/wsl/lib") INPUT(-l:libcuda.so.1)\n'


class Wheels(NamedTuple):
    folder: Path
    release: Release


class NoToolkitError(Exception):
    """The message says what to do about it."""


def machines_nvcc() -> Release | None:
    """Return the release of the nvcc that DeepGEMM and FlashInfer would run without the plugin."""
    home = _users_home()
    nvcc = home / "bin/nvcc" if home else shutil.which("nvcc") or _DEFAULT_HOME / "bin/nvcc"
    return _ask_release(nvcc)


@functools.cache
def has_nvcc() -> bool:
    """Return whether a server has an nvcc, counting the one that the plugin has set up."""
    return is_pips() or machines_nvcc() is not None


def deep_gemms_nvcc() -> Release | None:
    """Return the release of the nvcc that DeepGEMM's own variable names, if that is set."""
    nvcc = os.environ.get("DG_JIT_NVCC_COMPILER")
    return _ask_release(nvcc) if nvcc else None


def _ask_release(nvcc: Path | str) -> Release | None:
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    release = re.search(rb"release (\d+)\.(\d+)", banner)
    return (int(release[1]), int(release[2])) if release else None


def wanted_wheels() -> Wheels | None:
    """Return pip's toolkit, or None if another one will do. Raises NoToolkitError."""
    if _users_home() or (machines_nvcc() or (0, 0)) >= OLDEST:
        return None
    if (release := release_of(RUNTIME)) is None:
        raise NoToolkitError("Install the CUDA toolkit, 12.9 or later, and point CUDA_HOME at it.")
    wanted = [f"{name}=={release[0]}.{release[1]}.*" for name in _COMPILER]
    wanted = [
        pin for pin, name in zip(wanted, _COMPILER, strict=True) if release_of(name) != release
    ]
    wanted += [] if release_of(_HEADERS) else [_HEADERS]
    if wanted:
        raise NoToolkitError(f"Run {shlex.join(['pip', 'install', *wanted])}")
    if shutil.which("g++") is None:
        raise NoToolkitError("Install g++, which nvcc needs.")
    folder = metadata.distribution(_COMPILER[0]).locate_file(f"nvidia/cu{release[0]}")
    return Wheels(Path(str(folder)), release)


@functools.cache
def use_wheels() -> tuple[int, str] | None:
    """Point CUDA_HOME at pip's toolkit if need be, and return a line for the log."""
    try:
        if (wheels := wanted_wheels()) is None:
            return None
        os.environ["CUDA_HOME"] = str(_lay_out(wheels.folder))
    except NoToolkitError as error:
        return logging.WARNING, f"DeepGEMM and FlashInfer have no nvcc to compile with. {error}"
    except OSError as error:
        return logging.WARNING, f"pip's CUDA toolkit is not used: {error}. Set {settings.CACHE_DIR}"
    if shutil.which("ninja") is None:  # The environment was not activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    message = f"CUDA_HOME is {os.environ['CUDA_HOME']}, which links to pip's toolkit"
    if release_of(_RANDOM) is None:
        remedy = f"For FlashInfer's MoE and sampling kernels, run pip install {_RANDOM}"
        return logging.WARNING, f"{message}. {remedy}"
    return logging.INFO, message


def limit_jobs(log: Log) -> None:
    """Cap the compilers that run at once, unless the user has. For a GPU that shares its memory."""
    if "MAX_JOBS" not in os.environ:
        os.environ["MAX_JOBS"] = str(UNIFIED_COMPILE_JOBS)
        why = "as the compilers and the model share this machine's memory"
        log(logging.INFO, f"MAX_JOBS is {UNIFIED_COMPILE_JOBS}, {why}")


def report(log: Log) -> None:
    if line := use_wheels():
        log(*line)


def is_pips() -> bool:
    return Path(os.environ.get("CUDA_HOME", "")).parent.name == _FOLDER


def _users_home() -> Path | None:
    """Return the user's own CUDA_HOME. One of ours may have come from another node's launcher."""
    homes = (Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name)))
    return next((home for home in homes if home.parent.name != _FOLDER), None)


def release_of(distribution: str) -> Release | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        version = Version(metadata.version(distribution))
        return version.major, version.minor
    return None


def _lay_out(wheels: Path) -> Path:
    links = {name: wheels / name for name in ("include", "nvvm", "lib")}
    # Older releases of DeepGEMM read a kernel's name with this. The wheels lack it.
    if triton := package_folder("triton"):
        links["bin/cuobjdump"] = triton / "backends/nvidia/bin/cuobjdump"
    links |= {f"bin/{file.name}": file for file in sorted(wheels.glob("bin/*"))}
    for file in sorted(wheels.glob("lib/lib*")):
        links[f"lib64/{file.name}"] = file
        links.setdefault(f"lib64/{re.sub(r'(?<=[.]so)[.].*', '', file.name)}", file)
    digest = hashlib.sha256(repr(links).encode()).hexdigest()[:16]
    home = (settings.cache_folder() / _FOLDER / digest).absolute()
    stub = home / "lib64/stubs/libcuda.so"
    # A copy of the cache may have lost its links, or have files in their place.
    missing = [name for name in links if not (home / name).is_symlink()]
    if missing or not stub.is_file():
        with cache.lock(home.with_suffix(".lock")):
            for name in (name for name in missing if not (home / name).is_symlink()):
                cache.make_folder((link := home / name).parent)
                shutil.rmtree(link) if link.is_dir() else link.unlink(missing_ok=True)
                link.symlink_to(links[name])
            cache.write(stub, _LIBCUDA)
    return home
