"""vLLM's launcher on checked links, and its communicator sending INT8 between two processes."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from tests.formats import write_format
from tests.support import fake_links
from tests.support.ranks import on_ranks

PCIE = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"


@pytest.mark.parametrize("trouble", ["", "direct:crashes"])
def test_the_launcher_acts_on_the_links(trouble, enabled, monkeypatch, tmp_path):
    fake_links.install(monkeypatch, tmp_path, trouble)
    monkeypatch.setattr(
        type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(12, 0)
    )
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    monkeypatch.setenv("SM12X_ALL_REDUCE", "int8")
    model = str(write_format(tmp_path, "block"))
    config = EngineArgs(
        model, skip_tokenizer_init=True, tensor_parallel_size=4
    ).create_engine_config()
    assert config.parallel_config.disable_custom_all_reduce is bool(trouble)
    assert [name for name in fake_links.SET_BY_THE_PLUGIN if name in os.environ] == [
        "NCCL_P2P_DISABLE" if trouble else PCIE
    ]
    assert config.additional_config["sm12x"]["all_reduce"] == ["int8"]


@pytest.mark.parametrize(("ids", "is_checked"), [([1, 0], True), ([0, 4], False)])
def test_the_cards_are_those_of_device_ids(ids, is_checked, enabled, monkeypatch, tmp_path):
    """Only the first two are sm_12x."""
    processes = fake_links.install(monkeypatch, tmp_path, "direct:crashes")
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    model = str(write_format(tmp_path, "block"))
    config = EngineArgs(
        model, skip_tokenizer_init=True, tensor_parallel_size=2, device_ids=ids
    ).create_engine_config()
    assert config.parallel_config.disable_custom_all_reduce is bool(processes()) is is_checked


class OverGloo:
    """In place of vLLM's binding of NCCL, on a link of 2 GB/s."""

    disabled, world_size = False, 2

    def __init__(self, group, device):
        self.sends, self.receipts = [], []

    def all_reduce(self, x):
        time.sleep(x.nbytes / 2e9)
        return x + 1000

    def all_gather(self, out, x):
        dist.all_gather_into_tensor(out, x)

    def group_start(self):
        self.sends, self.receipts = [None] * 2, [None] * 2

    def send(self, x, peer):
        self.sends[peer] = x

    def recv(self, out, peer):
        self.receipts[peer] = out

    def group_end(self):
        dist.all_to_all_single(received := torch.cat(self.receipts), torch.cat(self.sends))
        for out, part in zip(self.receipts, received.chunk(2), strict=True):
            out.copy_(part)


@pytest.mark.parametrize("asked", [["int8"], []])
def test_only_large_sums_go_in_int8_and_only_if_asked(asked, monkeypatch):
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import cuda_communicator, pynccl

    monkeypatch.setattr(pynccl, "PyNcclCommunicator", OverGloo)
    monkeypatch.setattr(parallel_state, "_ENABLE_CUSTOM_ALL_REDUCE", False)
    for backend in ("SYMM_MEM", "FLASHINFER"):
        monkeypatch.setenv(f"VLLM_ALLREDUCE_USE_{backend}", "0")
    config = VllmConfig(additional_config={"sm12x": {"all_reduce": asked}})

    def run(rank):
        with set_current_vllm_config(config):
            world, cpu = dist.group.WORLD, torch.device("cpu")
            group = cuda_communicator.CudaCommunicator(world, cpu, world, "tp:0")
        x = torch.full((2**19,), rank + 1.0, dtype=torch.bfloat16)
        return [group.all_reduce(part).float().mean().item() for part in (x, x[:64])]

    for large, small in on_ranks(2, run):
        assert small >= 1000
        assert large == pytest.approx(3, rel=0.01) if asked else large >= 1000
