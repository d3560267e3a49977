"""`links.probe` for cards that are not there. FAKE_LINKS says what ails them."""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml

import sm12x_plugin.comm
from sm12x_plugin.comm import check, pcie

SET_BY_THE_PLUGIN = (
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC",
    "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE",
)


def install(monkeypatch, folder, trouble=""):
    """Returns a function that gives the processes that have started on a card so far."""
    for name, function in dict(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda n: f"GPU-{n}",
        nvmlDeviceGetName=lambda n: "A card",
        nvmlSystemGetDriverVersion=lambda: os.environ.get("FAKE_DRIVER", "580.1"),
        nvmlDeviceGetPciInfo=lambda n: SimpleNamespace(busId=f"00000000:FF:0{n}.7"),
        nvmlDeviceGetMaxPcieLinkGeneration=lambda n: 5,
        nvmlDeviceGetMaxPcieLinkWidth=lambda n: 16,
    ).items():
        monkeypatch.setattr(pynvml, name, function)
    (started := folder / "started").write_text("")
    monkeypatch.setenv("FAKE_LINKS", trouble)
    monkeypatch.setenv("FAKE_STARTED", str(started))
    monkeypatch.setenv("SM12X_CACHE_DIR", str(folder / "cache"))
    for name in SET_BY_THE_PLUGIN:  # So that they are unset again afterwards.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setattr(sm12x_plugin.comm, "probe", sys.modules[__name__], raising=False)
    for deadline in ("SECONDS_A_COPY", "SECONDS_AN_ALL_REDUCE"):
        monkeypatch.setattr(check, deadline, 1.0)
    monkeypatch.setattr(pcie, "SECONDS_TO_RUN", 1.0)
    return lambda: set(map(int, started.read_text().split()))


def count():
    return int(os.environ.get("FAKE_COUNT", 3))


def device(index):
    return str(index)


def start(device):
    with Path(os.environ["FAKE_STARTED"]).open("a") as file:
        print(os.getpid(), file=file)
    _suffer("start")
    return f"GPU-{device}"


def copy(source, target):
    if target == "2":
        _suffer("copy")
    return None if os.environ["FAKE_LINKS"] == "no peers" else 40.0 + int(source)


def all_reduce(device, rank, ranks, meeting):
    way = "net" if os.environ["NCCL_SHM_DISABLE"] == "1" else "host"
    if rank == 1:
        _suffer(way if os.environ.get("NCCL_P2P_DISABLE") == "1" else "direct")
    return 20.0, 10.0


def build_pcie():
    _suffer("build")


def time_pcie(device, rank, ranks, meeting, sizes, hidden):
    if rank == 1:
        _suffer("pcie")
    is_slow = os.environ["FAKE_LINKS"] == "slow"
    return [(30.0 if is_slow and tokens == max(sizes) else 10.0, 20.0) for tokens in sizes]


def _suffer(step):
    where, _, what = os.environ["FAKE_LINKS"].partition(":")
    if step in where.split():
        if what == "hangs":
            time.sleep(600)
        if what == "crashes":
            os._exit(139)
        raise RuntimeError(what)
