import pytest

from sm12x_plugin.core import tuning
from sm12x_plugin.engines.vllm import register
from tests.support.tunings import path_here


@pytest.fixture
def enabled(monkeypatch):
    monkeypatch.setenv("SM12X_PLUGIN", "1")
    monkeypatch.setenv("SM12X_FORCE", "1")
    # vLLM remembers this, and with DeepGEMM all of its kernels round their activation scales.
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    register()


@pytest.fixture
def raced(cache, monkeypatch):
    """Gives the one timing that a start has stored. The card has to be idle."""
    monkeypatch.setenv("SM12X_DISABLE", "")

    def timing():
        (found,) = tuning.read(path_here()).timings
        print(found)
        return found

    return timing
