"""Experts that our kernels take whole, from a build of vLLM that the plugin has never seen."""

from pathlib import Path

import pytest

from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.ops import moe
from sm12x_plugin.engines.vllm.standalone import forward
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.engines.trials import as_a_nightly
from tests.layers import assert_rows_match, exact_case
from tests.support.vllm_layers import load, moe_config, some_config

# SGLang's tests cover the code that the two share.
pytestmark = [
    pytest.mark.newest,
    pytest.mark.exhaustive,
    pytest.mark.usefixtures("worker", "cache"),
]

FAKE_CARD = Path(__file__).parent / "fake_card"
UP_BEFORE_GATE = (
    "model_executor/layers/fused_moe/routed_experts.py",
    'if shard_id == "w1":\n            expert_data = expert_data.narrow(shard_dim, 0, shard_size)',
    'if shard_id == "w1":\n            expert_data = expert_data.chunk(2, shard_dim)[1]',
)


def test_a_nightly_that_loads_as_the_release_does_is_served(tmp_path, monkeypatch, log):
    monkeypatch.setenv("SM12X_PREFER", "moe")
    as_a_nightly(compat.ENGINE, FAKE_CARD, tmp_path, monkeypatch)
    whole, batch = exact_case(MoeSpec(4, 2, 128, 64), "mxfp4", 3)
    assert_rows_match(forward(load(whole, "v4-flash"), batch), reference_moe(whole, batch))
    assert "0.1.dev20904+g179dd0fa9 is untested" in log()[0]


def test_one_with_another_layout_keeps_its_own_kernel(tmp_path, monkeypatch, log):
    from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

    monkeypatch.setenv("SM12X_PREFER", "moe")
    as_a_nightly(compat.ENGINE, FAKE_CARD, tmp_path, monkeypatch, UP_BEFORE_GATE)
    with some_config():
        method = Mxfp4MoEMethod(moe_config(4, 2, 128, 128))
    assert not issubclass(method.experts_cls, moe.Sm12xExperts)
    assert "failed the trial of its MXFP4 loader: a row is" in log()[-1]
