"""The host's cards and what lies between them. A launcher may not start CUDA to ask."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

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
    """Return the host's cards. NVML answers, as CUDA would keep memory. Raises OSError."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [_slot(handle) for handle in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise OSError(f"it needs an NVIDIA GPU, and NVML failed: {error}") from error


def _slot(handle: object) -> Slot:
    import pynvml

    address, link = pynvml.nvmlDeviceGetPciInfo(handle).busId, ("unknown", "unknown")
    with contextlib.suppress(pynvml.NVMLError):  # A Spark's GPU is not on PCIe.
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
        link = str(generation), str(pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle))
    identity = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Slot(*identity, pynvml.nvmlSystemGetDriverVersion(), address, *link, _iommu(address))


def _iommu(address: str) -> str:
    """Return the IOMMU's mode for a card. NVML gives its domain eight digits, and Linux four."""
    device = _PCI / address.lower()[-12:]
    if not (kind := device / "iommu_group" / "type").exists():
        return "off" if device.exists() and not kind.parent.exists() else "unknown"
    return _IOMMU_MODES.get(mode := kind.read_text().strip(), mode)


def fingerprint(found: list[Slot]) -> str:
    variables = [os.environ.get(name) for name in _VARIABLES]
    return hashlib.sha256(json.dumps([found, variables]).encode()).hexdigest()[:16]
