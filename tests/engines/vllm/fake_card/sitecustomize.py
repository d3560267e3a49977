"""With this folder on PYTHONPATH, vLLM finds the GPUs named in FAKE_CARDS, such as "12.0,8.6".

Only the driver is faked: NVML's answers, and a libcuda that lets vLLM's own extensions load.
"""

import ctypes
import importlib.abc
import importlib.machinery
import os
import sys
from types import SimpleNamespace


def _fake_nvml(nvml):
    import torch

    ctypes.CDLL(os.environ["FAKE_LIBCUDA"], mode=ctypes.RTLD_GLOBAL)
    cards = [tuple(map(int, card.split("."))) for card in os.environ["FAKE_CARDS"].split(",")]
    memory = int(os.environ.get("FAKE_MEMORY", 96 * 2**30))
    nvml.nvmlInit = nvml.nvmlShutdown = lambda: None
    nvml.nvmlDeviceGetCount = lambda: len(cards)
    nvml.nvmlDeviceGetHandleByIndex = lambda index: index
    nvml.nvmlDeviceGetCudaComputeCapability = lambda handle: cards[handle]
    nvml.nvmlDeviceGetName = lambda handle: "A card of no known name"
    nvml.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(total=memory, free=memory, used=0)
    torch.cuda._device_count_nvml = nvml.nvmlDeviceGetCount


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "vllm.third_party.pynvml":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), _fake_nvml(module))
        return spec


sys.meta_path.insert(0, _Finder())
