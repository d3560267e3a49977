"""The cards and software at hand."""

import contextlib
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from sm12x_plugin.common.capability import Capability
from sm12x_plugin.policy.deployment import Software

DISTRIBUTIONS = ("torch", "triton", "vllm", "sglang", "flashinfer-python", "flashinfer-cubin")


class Card(NamedTuple):
    name: str
    capability: Capability


def find_cards() -> list[Card]:
    """Those that CUDA shows, in its order."""
    import torch

    if torch.version.hip or not torch.cuda.is_available():
        return []
    return [
        Card(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
        for index in range(torch.cuda.device_count())
    ]


def find_software() -> Software:
    versions = {}
    for name in DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Software(versions, _nvcc_version(), shutil.which("ninja") is not None)


def _nvcc_version() -> tuple[int, int] | None:
    """Of the nvcc that DeepGEMM and FlashInfer would run."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = Path(home, "bin", "nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    release = re.search(rb"release (\d+)\.(\d+)", banner)
    return (int(release[1]), int(release[2])) if release else None
