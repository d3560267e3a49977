"""The same tests run on an FP8 GPU where there is one, and in Triton's interpreter elsewhere."""

import importlib.util
import os
import sys
import tempfile

import pytest
import torch

from sm12x_plugin.core.capability import has_fp8
from tests.support import sm120_on_hopper

ON_GPU = (
    os.environ.get("TRITON_INTERPRET") != "1"
    and torch.cuda.is_available()
    and has_fp8(torch.cuda.get_device_capability())
)
ENGINES = {name: importlib.util.find_spec(name) is not None for name in ("vllm", "sglang")}

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support.interpreter_types import remember_types

    remember_types()
for variable in ("SM12X_PLUGIN", "SM12X_FORCE", "SM12X_OPS", "SM12X_PREFER", "SM12X_DISABLE"):
    os.environ.pop(variable, None)
if ON_GPU:  # Or a test of our kernels might run the engine's. Those of the race turn it on.
    os.environ["SM12X_DISABLE"] = "race"
# So that no test reads, or writes, the user's own tuning.
_cache = tempfile.TemporaryDirectory()
os.environ["SM12X_CACHE_DIR"] = _cache.name
torch.set_num_threads(1)

# A path named on the command line is collected regardless, and fails if it cannot run.
LEFT_OUT = {}
if not ON_GPU:
    LEFT_OUT["gpu"] = "no FP8 GPU"
for engine, installed in ENGINES.items():
    if not installed:
        LEFT_OUT[f"engines/{engine}"] = f"no {engine}"
    elif ON_GPU:
        LEFT_OUT[f"engines/{engine}"] = "its fake card would hide the GPU"
    if ON_GPU and not installed:
        LEFT_OUT[f"gpu/{engine}"] = f"no {engine}"
collect_ignore = list(LEFT_OUT)


def pytest_addoption(parser):
    parser.addoption(
        "--configs",
        metavar="FOLDER",
        help="run the whole-model tests on each model's folder in this one, at every card count",
    )
    parser.addoption(
        "--as-sm120",
        action="store_true",
        help="on a Hopper card, run the code that Triton generates for sm_120",
    )


def pytest_configure(config):
    if config.getoption("as_sm120"):
        if not ON_GPU or torch.cuda.get_device_capability() != (9, 0):
            raise pytest.UsageError("--as-sm120 needs a card of capability 9.0")
        sm120_on_hopper.install(config.cache.mkdir("sm120-on-hopper"))


def forget_the_start():
    """Leave the engines' servers as a new process has them."""
    for engine in ENGINES:
        module = sys.modules.get(f"sm12x_plugin.engines.{engine}.server")
        for name in ("SERVER", "LAUNCHER"):
            if server := getattr(module, name, None):
                server.__init__(server.engine)


@pytest.fixture(autouse=True)
def _new_start():
    yield
    forget_the_start()


@pytest.fixture
def tracing(monkeypatch):
    """A fresh torch.compile, which would ask an engine's fake card for its random state."""
    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.compiler.reset()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder, and a function after which tuning is read as by a new process."""
    from sm12x_plugin.core import tuning
    from sm12x_plugin.runtime import device

    def restart():
        device.device_of.cache_clear()
        tuning.load.cache_clear()
        tuning.why_unused.cache_clear()
        forget_the_start()

    monkeypatch.setenv("SM12X_CACHE_DIR", str(tmp_path / "cache"))
    restart()
    yield restart
    restart()


def pytest_report_header(config):
    where = torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter"
    where += ", as built for sm_120" if config.getoption("as_sm120") else ""
    return [f"kernels run on: {where}"] + [
        f"left out: tests/{path} ({why})" for path, why in LEFT_OUT.items()
    ]


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the self-check, which takes the interpreter a minute for a MoE block."""
    from sm12x_plugin.autotune import bind
    from tests.support.self_check import skipping_the_self_check

    monkeypatch.setattr(bind._Binding, "_check", lambda _, plans: {plan: plan for plan in plans})
    with skipping_the_self_check():
        yield


@pytest.fixture
def blocks_run(monkeypatch):
    """The sizes of an engine's batches that the MoE block has served."""
    from sm12x_plugin.autotune.block import Block

    def noted(self, x, token_ids):
        if (out := try_run(self, x, token_ids)) is not None:
            sizes.append(len(x))
        return out

    sizes, try_run = [], Block.try_run
    monkeypatch.setattr(Block, "try_run", noted)
    return sizes
