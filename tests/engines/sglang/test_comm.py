"""SGLang's launcher on checked links, and its group sending INT8 between two processes."""

import inspect
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sm12x_plugin.core import toolkit
from sm12x_plugin.engines.sglang.standalone import resolve
from tests.formats import write_format
from tests.support import fake_links
from tests.support.ranks import on_ranks

PCIE = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"


@pytest.fixture(autouse=True)
def _environment():
    """SGLang's resolution sets variables, which later tests would take for a user's."""
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("trouble", ["", "direct:crashes"])
def test_the_launcher_acts_on_the_links(trouble, enabled, monkeypatch, tmp_path):
    fake_links.install(monkeypatch, tmp_path, trouble)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(toolkit, "machines_nvcc", lambda: (13, 0))
    resolved = resolve(write_format(tmp_path, "block"), "--tp-size", "4").resolved_dict()
    assert resolved["disable_custom_all_reduce"] is bool(trouble)
    assert [name for name in fake_links.SET_BY_THE_PLUGIN if name in os.environ] == [
        "NCCL_P2P_DISABLE" if trouble else PCIE
    ]


@pytest.mark.parametrize("asked", ["int8", ""])
def test_only_large_sums_go_in_int8_and_only_if_asked(asked, enabled, monkeypatch):
    from sglang.srt.distributed import parallel_state

    def on_a_slow_link(x, **_):
        time.sleep(x.nbytes / 2e9)
        x += 1000

    monkeypatch.setenv("SM12X_ALL_REDUCE", asked)
    monkeypatch.setattr(dist, "all_reduce", on_a_slow_link)
    monkeypatch.setattr(parallel_state, "is_cuda_alike", lambda: False)

    def run(rank):
        flags = inspect.signature(parallel_state.init_model_parallel_group).parameters
        group = parallel_state.init_model_parallel_group(
            [[0, 1]], rank, "gloo", group_name="tp", **{n: False for n in flags if "use_" in n}
        )
        x = torch.full((2**19,), rank + 1.0, dtype=torch.bfloat16)
        small = x[:64].clone()
        for each in (x, small):
            group._all_reduce_in_place(each)
        return x.float().mean().item(), small.float().mean().item()

    for large, small in on_ranks(2, run):
        assert small >= 1000
        assert large == pytest.approx(3, rel=0.01) if asked else large >= 1000
