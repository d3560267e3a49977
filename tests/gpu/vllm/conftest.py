import pytest

from sm12x_plugin.engines.vllm import register


@pytest.fixture
def enabled(monkeypatch):
    monkeypatch.setenv("SM12X_PLUGIN", "1")
    monkeypatch.setenv("SM12X_FORCE", "1")
    # vLLM remembers this, and with DeepGEMM all of its kernels round their activation scales.
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    register()
