"""Fakes the cards, their driver and the other ranks, for the rest of this process's life."""

import contextlib
import ctypes
import importlib
import mmap
import os
import re
import resource
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from sm12x_plugin.core.capability import is_spark
from sm12x_plugin.doctor.dry_run import tensors
from sm12x_plugin.doctor.dry_run.outcome import Machine
from sm12x_plugin.policy.memory import context_bytes

# The symbols that the engines' extensions link against. 100 is CUDA_ERROR_NO_DEVICE.
_DRIVER = "".join(
    f"int {name}(void) {{ return 100; }}"
    for name in ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
)
_LARGEST_MAPPING = 2**28
_COMPILING = re.compile(r"\b(ninja|nvcc)'")


class NeedsCardError(RuntimeError):
    """Raised for what only a real start can do."""


class Handle(contextlib.nullcontext):
    """Stands for a stream, an event or a pool of memory."""

    cuda_stream, device = 0, tensors.CARD

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def record(self, *args: Any) -> None:
        pass

    synchronize = wait = wait_event = wait_stream = record


def free_bytes(machine: Machine) -> int:
    """Return what CUDA would say is free. On a Spark, the host's tensors take from it too."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    used = context_bytes(ranks) + tensors.bytes_in(tensors.CARD)
    if is_spark(machine.card.capability):
        used += tensors.bytes_in(tensors.HOST)
    return machine.card.memory_bytes - used


def load_driver() -> None:
    """Load libcuda, or where the machine has none, a stub that lets extensions be imported."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        return
    with tempfile.NamedTemporaryFile(suffix=".so") as stub:
        command = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", stub.name, "-x", "c", "-"]
        subprocess.run(command, input=_DRIVER, text=True, check=True)
        ctypes.CDLL(stub.name, mode=ctypes.RTLD_GLOBAL)


def fake_cuda(machine: Machine) -> None:
    """Have torch describe these cards, and do nothing where it would drive one."""
    # These look for a card as they load, and would go on to use it.
    import torch._dynamo
    import transformers.modeling_utils  # noqa: F401
    import triton

    with contextlib.suppress(ImportError):
        import torchvision  # noqa: F401

    card = machine.card
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=card.memory_bytes,
        multi_processor_count=card.sm_count,
        L2_cache_size=card.l2_bytes,
        shared_memory_per_block_optin=101_376
        if major == 12 or (major, minor) == (8, 9)
        else 232_448,
        is_integrated=is_spark(card.capability),
    )

    def constant(value: Any) -> Any:
        return lambda *args, **kwargs: value

    def memory(*args: Any) -> tuple[int, int]:
        return max(0, free_bytes(machine)), card.memory_bytes

    shared = {
        "device_count": constant(machine.cards),
        "current_stream": Handle,
        "memory_stats": constant({}),
        **dict.fromkeys(
            ("synchronize", "empty_cache", "set_stream", "reset_peak_memory_stats"), constant(None)
        ),
        **dict.fromkeys(
            ("memory_allocated", "memory_reserved", "max_memory_allocated"), constant(0)
        ),
    }
    vars(torch.cuda).update(
        shared,
        is_available=constant(True),
        _device_count_nvml=constant(machine.cards),
        current_device=constant(0),
        get_device_capability=constant(card.capability),
        get_device_name=constant(card.name),
        get_device_properties=constant(properties),
        mem_get_info=memory,
        is_current_stream_capturing=constant(False),
        set_device=constant(None),
        set_per_process_memory_fraction=constant(None),
        **dict.fromkeys(("Stream", "Event", "default_stream", "stream", "device"), Handle),
    )
    vars(torch.accelerator).update(
        shared,
        current_device_index=constant(0),
        set_device_index=constant(None),
        device_index=Handle,
        get_memory_info=memory,
    )
    if is_spark(card.capability):  # There the engines ask the system how much is free.
        psutil = importlib.import_module("psutil")
        real = psutil.virtual_memory()
        vars(psutil)["virtual_memory"] = lambda: real._replace(
            available=memory()[0], free=memory()[0], total=card.memory_bytes
        )
    triton.JITFunction.run = triton.runtime.Autotuner.run = constant(None)
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = f"{major}.{minor}"


def fake_ranks() -> None:
    """Have every process group answer at once, as if the other ranks were like this one."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    join, new_group = dist.init_process_group, dist.new_group

    def join_alone(*args: Any, world_size: int, rank: int, **kwargs: Any) -> None:
        join("fake", rank=rank, world_size=world_size, store=FakeStore())

    vars(dist).update(
        init_process_group=join_alone,
        new_group=lambda ranks=None, *args, **kwargs: new_group(ranks, backend="fake"),
        barrier=lambda *args, **kwargs: None,
        monitored_barrier=lambda *args, **kwargs: None,
    )
    vars(torch).update(Stream=Handle, Event=Handle)


def without_communicators(coordinator: Any, but: str = "") -> None:
    """Have an engine's class for a group of ranks open no channels, except in the group `but`."""
    construct = coordinator.__init__

    def construct_alone(self: Any, *args: Any, **kwargs: Any) -> None:
        if not but or kwargs.get("group_name") != but:
            kwargs |= {name: False for name in kwargs if name.startswith("use_")}
        construct(self, *args, **kwargs)

    coordinator.__init__ = construct_alone


def spare_the_host() -> None:
    """Refuse to compile kernels, and to let a model that escapes `meta` fill the host's memory."""
    spawn = subprocess.Popen.__init__

    def spawn_no_compiler(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        if _COMPILING.search(str(args)) and "--version" not in str(args):
            self._child_created = False
            raise NeedsCardError("it compiles a kernel, which needs a card to load")
        spawn(self, args, *rest, **options)

    subprocess.Popen.__init__ = spawn_no_compiler  # type: ignore[method-assign]

    class SmallMapping(mmap.mmap):
        def __new__(cls, file: int, length: int, *args: Any, **kwargs: Any) -> Any:
            if length > _LARGEST_MAPPING:
                raise NeedsCardError(f"it maps {length:,} bytes of the host's memory")
            return super().__new__(cls, file, length, *args, **kwargs)

    vars(sys.modules["mmap"])["mmap"] = SmallMapping
    with open("/proc/self/statm") as sizes:
        held = int(sizes.read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held + 6 * 2**30,) * 2)
