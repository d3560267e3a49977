"""The host's cards and what lies between them. A launcher may not start CUDA to ask."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from sm12x_plugin.core.process import ask_nvidia_smi

_PCI = Path("/sys/bus/pci/devices")
# They decide which cards a number means, and which way NCCL takes between them.
_VARIABLES = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NCCL_P2P_LEVEL"
_IOMMU_MODES = {"identity": "passthrough", "DMA": "translating", "DMA-FQ": "translating"}


class Slot(NamedTuple):
    uuid: str
    name: str
    driver: str
    address: str
    # The most that the card and its slot allow. An idle card drops to a lower generation.
    generation: str
    width: str
    iommu: str


def slots() -> list[Slot]:
    """Raises OSError."""
    fields = "uuid,name,driver_version,pci.bus_id,pcie.link.gen.max,pcie.link.width.max"
    return [Slot._make([*row, _iommu(row[3])]) for row in ask_nvidia_smi(fields)]


def _iommu(address: str) -> str:
    """nvidia-smi gives the domain eight digits, and Linux four."""
    device = _PCI / address.lower()[-12:]
    if not (kind := device / "iommu_group" / "type").exists():
        return "off" if device.exists() and not kind.parent.exists() else "unknown"
    return _IOMMU_MODES.get(mode := kind.read_text().strip(), mode)


def fingerprint(found: list[Slot]) -> str:
    variables = [os.environ.get(name) for name in _VARIABLES]
    return hashlib.sha256(json.dumps([found, variables]).encode()).hexdigest()[:16]
