"""Real vLLM on fake cards, in this process and in those that it starts."""

import atexit
import logging
import os
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.engines.processes import patches_for, run_fresh
from tests.support.servers import outcomes

# vLLM's own kernels judge every layer by the first card.
CARDS = ["12.0", "12.1", "8.6", "8.9", "9.0", "10.0"]

_FAKE_CARD = Path(__file__).parent / "fake_card"
_scratch = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, _scratch)
_libcuda = _scratch / "libcuda.so.1"
subprocess.run(
    ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", _libcuda, _FAKE_CARD / "libcuda.c"],
    check=True,
)
os.environ.update(
    FAKE_CARDS=",".join(CARDS),
    FAKE_LIBCUDA=str(_libcuda),
    HF_HUB_OFFLINE="1",
    # Or each process that imports Humming starts two more, to build for a card.
    HUMMING_DISABLE_PARALLEL_BUILD="1",
    VLLM_CACHE_ROOT=str(_scratch),
    # So that vLLM offers FlashInfer's kernels on a machine without nvcc too.
    VLLM_HAS_FLASHINFER_CUBIN="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
runpy.run_path(str(_FAKE_CARD / "sitecustomize.py"))
collect_ignore = [] if patches_for("vllm") else ["test_patches.py"]


def on_card(card, function, *args, first_on_path=None, **environment):
    environment["FAKE_CARDS"] = card
    return run_fresh(_FAKE_CARD, environment, function, *args, first_on_path=first_on_path)


@pytest.fixture
def child_environment():
    root = Path(__file__).parents[3]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [_FAKE_CARD, root]))}


@pytest.fixture(autouse=True)
def _fresh_plugin(monkeypatch):
    """The plugin as its entry point leaves it: installed, and not enabled."""
    from vllm.plugins import load_general_plugins

    from sm12x_plugin.engines.vllm import enable
    from sm12x_plugin.engines.vllm.compat import log_once

    monkeypatch.setenv("SM12X_PLUGIN", "0")
    for carried in ("SM12X_OPS", "SM12X_DISABLE"):  # A worker sets them from its config.
        monkeypatch.setenv(carried, "")
    load_general_plugins()
    log_once.cache_clear()
    monkeypatch.setattr(enable, "_carried", None)
    monkeypatch.setattr(enable, "_config", None)


@pytest.fixture
def enabled(monkeypatch):
    monkeypatch.setenv("SM12X_PLUGIN", "1")


@pytest.fixture
def worker(enabled, monkeypatch):
    """This process as a worker is before its first layer runs."""
    import torch
    from vllm.v1.worker import workspace

    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    workspace.init_workspace_manager(torch.device("cpu"))
    yield
    workspace.reset_workspace_manager()


@pytest.fixture
def log(caplog, monkeypatch):
    """A function that returns the lines logged so far that mention the plugin."""
    from vllm import logger

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    logger._print_warning_once.cache_clear()
    return lambda: outcomes(line for line in caplog.messages if "sm12x" in line)
