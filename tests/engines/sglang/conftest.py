"""Real SGLang on a fake card, in this process and in those that it starts."""

import logging
import os
import runpy
from pathlib import Path

import pytest

from tests.engines.processes import (
    ROOT,
    patches_for,
    run_fresh,
)
from tests.support.servers import outcomes

_FAKE_CARD = Path(__file__).parent / "fake_card"
os.environ.update(FAKE_CARD="12.0", FAKE_DEEP_GEMM="old", HF_HUB_OFFLINE="1")
runpy.run_path(str(_FAKE_CARD / "sitecustomize.py"))
collect_ignore = [] if patches_for("sglang") else ["test_patches.py"]


def on_card(card, function, *args, first_on_path=None, **environment):
    environment["FAKE_CARD"] = card
    return run_fresh(_FAKE_CARD, environment, function, *args, first_on_path=first_on_path)


@pytest.fixture
def child_environment():
    return os.environ | {"PYTHONPATH": f"{_FAKE_CARD}{os.pathsep}{ROOT}", "SM12X_PLUGIN": "0"}


@pytest.fixture(scope="session")
def scheduler(tmp_path_factory):
    """This process as a scheduler is when it builds its model, with the plugin not enabled."""
    from tests.formats import write_format
    from tests.support.sglang_launches import become_scheduler

    become_scheduler(write_format(tmp_path_factory.mktemp("model"), "block"))


@pytest.fixture
def enabled(scheduler, monkeypatch):
    monkeypatch.setenv("SM12X_PLUGIN", "1")


class ReachedStockError(Exception):
    pass


@pytest.fixture
def stock(scheduler, monkeypatch):
    """SGLang's module, whose ops now take CPU tensors and whose own kernel says it was reached."""
    import torch
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    from sm12x_plugin.engines.sglang.ops import moe as adapter

    def on_cpu(op):
        cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        return lambda *args, **kwargs: op.default.redispatch(cuda, *args, **kwargs)

    def needs_a_card(*args, **kwargs):
        raise ReachedStockError

    for name in ("inplace_fused_experts", "outplace_fused_experts"):
        monkeypatch.setattr(fused_moe, name, on_cpu(getattr(torch.ops.sglang, name)))
    monkeypatch.setattr(fused_moe, "_prepare_fused_moe_run", needs_a_card)
    monkeypatch.setattr(adapter, "_settings", {})
    return fused_moe


@pytest.fixture
def flashinfer_experts(enabled, monkeypatch):
    from tests.support import flashinfer_mxfp4

    return flashinfer_mxfp4.stand_in(monkeypatch)


@pytest.fixture
def log(caplog):
    """A function that returns the plugin's lines so far."""
    from sm12x_plugin.engines.sglang.compat import log_once

    log_once.cache_clear()
    caplog.set_level(logging.INFO, "sglang.sm12x_plugin")
    return lambda: outcomes(line for line in caplog.messages if line.startswith("sm12x:"))
