"""SGLang's kernels as `sm12x bench` loads them, and the layers that tuning leaves to them."""

import logging
import os
from unittest import mock

import pytest
import torch

from sm12x_plugin.bench import jobs
from sm12x_plugin.bench.ops import case_of
from sm12x_plugin.checkpoint.quantization import Format, Scheme
from sm12x_plugin.engines.sglang import baselines, linear
from sm12x_plugin.policy.layers import LinearLayer, MoeLayer
from sm12x_plugin.policy.rivals import Rival
from tests.engines.sglang.conftest import ReachedStockError
from tests.formats import write_format
from tests.measuring import fake_card
from tests.support.sglang_launches import become_scheduler
from tests.support.tunings import record_faster

BLOCK = Scheme(Format.FP8_BLOCK, (128, 128))
EXPERTS, DENSE = MoeLayer(4, 2, 128, 128, BLOCK), LinearLayer("o", 128, 256, BLOCK)
CHANNEL = EXPERTS._replace(scheme=Scheme(Format.FP8_CHANNEL))


@pytest.fixture(autouse=True)
def _card(enabled, stock, cache, monkeypatch, tmp_path):
    """Each peer publishes settings for the whole process, so the usual ones are put back."""
    fake_card(monkeypatch)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # It drops pytest's handler.
    monkeypatch.setattr(linear.trust, "checked", {})
    with mock.patch.dict(os.environ):
        yield
    monkeypatch.setenv("SM12X_PLUGIN", "0")
    become_scheduler(write_format(tmp_path, "block"))


def timed(layer, backend="auto"):
    return jobs.time_peer(layer, baselines.__name__, backend, [(2, "uniform")])


@pytest.mark.parametrize(
    "layer",
    [
        EXPERTS._replace(limit=1.0),
        CHANNEL._replace(activation="gelu"),
        EXPERTS._replace(scheme=Scheme(Format.MXFP4), limit=10.0),
        DENSE,
    ],
    ids=lambda layer: case_of(layer).name,
)
def test_a_peer_gets_the_very_layer_that_ours_does(layer, monkeypatch):
    """Ours is the one kernel that runs here, so it plays the peer behind SGLang's loader."""
    monkeypatch.setenv("SM12X_OPS", "moe,linear")
    result = timed(layer)
    assert isinstance(result, jobs.Timed) and result.worst_error < 0.02, result


@pytest.mark.parametrize(
    ("layer", "backend", "kernel"),
    [
        (EXPERTS, "triton", "Fp8MoEMethod on triton"),
        (DENSE, "triton", "triton_w8a8_block_fp8_linear"),
        (DENSE, "cutlass", "cutlass_w8a8_block_fp8_linear_with_fallback"),
    ],
)
def test_a_backend_gives_sglangs_own_kernel(layer, backend, kernel, monkeypatch):
    monkeypatch.setenv("SM12X_OPS", jobs.ENVIRONMENT["SM12X_OPS"])
    copies = [case_of(layer).weights(torch.Generator()) for _ in range(2)]
    name, runs = baselines.load(layer, copies, backend)
    assert (name, len(runs)) == (kernel, 2) and backend in baselines.displaced(layer)


def test_a_backend_that_cannot_take_the_layer_gives_sglangs_reason():
    assert "DeepGEMM is not available" in timed(DENSE, "deep_gemm").reason


def test_experts_are_left_to_a_kernel_that_was_faster(cache, log, monkeypatch):
    record_faster(Rival("sglang", "triton"), CHANNEL.name)
    cache()
    with pytest.raises(ReachedStockError):
        timed(CHANNEL)
    assert any("sm12x tune measured Theirs 1.25x as fast" in line for line in log())
    assert timed(EXPERTS).worst_error < 0.02
    monkeypatch.setenv("SM12X_OPS", "moe")
    assert timed(CHANNEL).worst_error < 0.02


def test_a_dense_layer_is_left_to_a_kernel_that_was_faster(cache, monkeypatch):
    from sglang.srt.layers.quantization import fp8_utils

    def triton(*_):
        raise ReachedStockError

    monkeypatch.setattr(fp8_utils, "triton_w8a8_block_fp8_linear", triton)
    layer = DENSE._replace(n=64)
    record_faster(Rival("sglang", *baselines.displaced(layer)), case_of(layer).name)
    cache()
    with pytest.raises(ReachedStockError):
        timed(layer)
