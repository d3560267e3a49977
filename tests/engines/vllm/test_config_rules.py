"""What the plugin changes or refuses as vLLM makes its config."""

import os

import pytest
from vllm.config import CacheConfig
from vllm.engine.arg_utils import EngineArgs

from sm12x_plugin.engines.vllm import card
from tests.formats import write_format
from tests.support.checkpoints import write_config

pytestmark = pytest.mark.usefixtures("enabled")


def config_of(folder, **flags):
    return EngineArgs(model=str(folder), skip_tokenizer_init=True, **flags).create_engine_config()


@pytest.fixture
def spark(monkeypatch):
    monkeypatch.setattr(card, "own_capability", lambda: (12, 1))
    monkeypatch.setenv("MAX_JOBS", "")  # So that it is restored.
    monkeypatch.delenv("MAX_JOBS")


def test_a_spark_keeps_memory_for_its_system_and_its_compilers(spark, tmp_path):
    assert config_of(write_format(tmp_path, "block")).cache_config.gpu_memory_utilization == 0.85
    assert os.environ["MAX_JOBS"] == "2"


@pytest.mark.parametrize("fraction", ["0.92", "1.0"])
def test_the_users_own_values_win_even_if_they_are_the_default(fraction, spark, tmp_path):
    os.environ["MAX_JOBS"] = "12"
    config = config_of(write_format(tmp_path, "block"), gpu_memory_utilization=float(fraction))
    assert config.cache_config.gpu_memory_utilization == float(fraction)
    assert os.environ["MAX_JOBS"] == "12"


def test_a_card_with_its_own_memory_keeps_vllms_defaults(tmp_path, monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    cache = config_of(write_format(tmp_path, "block")).cache_config
    assert cache.gpu_memory_utilization == CacheConfig().gpu_memory_utilization
    assert "MAX_JOBS" not in os.environ


def test_e5m2_weights_are_refused(tmp_path):
    quantization = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e5m2")
    with pytest.raises(ValueError, match=r"sm12x: .* E5M2.* Use a checkpoint in E4M3"):
        config_of(write_config(tmp_path / "model", None, quantization_config=quantization))
