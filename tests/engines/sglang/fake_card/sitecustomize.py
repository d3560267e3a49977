"""With this folder on PYTHONPATH, SGLang finds eight GPUs of the capability in FAKE_CARD.

Only the card is faked, and the binaries that cannot load without one. FAKE_DEEP_GEMM is
"capable" for a DeepGEMM with sm_120 kernels, "old" for one without, and unset for none.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from types import ModuleType, SimpleNamespace


class _Binary(ModuleType):
    """Has every function, and fails if one is called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "fp8_einsum" and os.environ.get("FAKE_DEEP_GEMM") == "old":
            raise AttributeError(name)
        if name == "get_num_sms":
            return lambda: _properties().multi_processor_count

        def needs_a_card(*args, **kwargs):
            raise RuntimeError(f"{self.__name__}.{name} needs a card")

        return needs_a_card


def _capability(device=None):
    return tuple(map(int, os.environ["FAKE_CARD"].split(".")))


def _memory():
    return int(os.environ.get("FAKE_MEMORY", 96 * 2**30))


def _properties(device=None):
    major, minor = _capability()
    return SimpleNamespace(
        name="A card of no known name",
        major=major,
        minor=minor,
        total_memory=_memory(),
        multi_processor_count=188,
        shared_memory_per_block_optin=101_376,
    )


def _fake_cuda():
    # These look for a card as they load, and would go on to use it.
    import torch._dynamo
    import torchvision  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = os.environ["FAKE_CARD"]
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 8,
        current_device=lambda: 0,
        get_device_capability=_capability,
        get_device_name=lambda device=None: _properties().name,
        get_device_properties=_properties,
        mem_get_info=lambda device=None: (_memory(), _memory()),
    )


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        package = name.partition(".")[0]
        if name == "sglang":
            _fake_cuda()
        # SGLang has a stand-in of its own for the scalar types.
        absent = package == "deep_gemm" and not os.environ.get("FAKE_DEEP_GEMM")
        if absent or name == "sgl_kernel.scalar_type":
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if package in ("sgl_kernel", "deep_gemm"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Binary(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())
