"""Experts that our kernels take whole, from a build of SGLang that the plugin has never seen."""

from pathlib import Path

import pytest

from sm12x_plugin.engines import trial
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.standalone import forward
from sm12x_plugin.ops.moe.reference import reference_moe
from tests.engines.sglang.test_nvfp4 import SHAPE, W4A4, load, theirs  # noqa: F401
from tests.engines.trials import as_a_nightly
from tests.layers import assert_rows_match
from tests.support.fp4_kernels import experts_case

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("cache")]

FAKE_CARD = Path(__file__).parent / "fake_card"
UP_BEFORE_GATE = (
    "srt/layers/moe/fused_moe_triton/layer.py",
    '(switch_w13 and shard_id == "w1") or (not switch_w13 and shard_id == "w3")',
    '(switch_w13 and shard_id == "w3") or (not switch_w13 and shard_id == "w1")',
)


@pytest.fixture(autouse=True)
def _taken_whole(monkeypatch):
    monkeypatch.setenv("SM12X_PREFER", "moe")


def test_a_nightly_that_loads_as_the_release_does_is_tried_once_and_served(
    tmp_path, monkeypatch, log
):
    as_a_nightly(compat.ENGINE, FAKE_CARD, tmp_path, monkeypatch)
    whole, batch = experts_case(SHAPE, 2)
    for _ in ("the first start", "the next"):
        assert_rows_match(forward(load(whole, W4A4[0]), batch), reference_moe(whole, batch))
        trial._try_once.cache_clear()
        compat.ENGINE.server.layers.clear()
        monkeypatch.setattr(trial, "Worker", None)
    assert "0.1.dev20904+g179dd0fa9 is untested" in log()[0]


def test_one_with_another_layout_keeps_its_own_kernel(tmp_path, monkeypatch, log):
    as_a_nightly(compat.ENGINE, FAKE_CARD, tmp_path, monkeypatch, UP_BEFORE_GATE)
    layer = load(experts_case(SHAPE, 1)[0], W4A4[0])
    assert layer.quant_method.sm12x is None
    assert "failed the trial of its NVFP4 loader: a row is" in log()[-1]
