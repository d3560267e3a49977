"""vLLM's kernels as `sm12x bench` loads them, and the layers that tuning leaves to them."""

import pytest
import torch
from vllm import _custom_ops

from sm12x_plugin.bench import jobs
from sm12x_plugin.bench.ops import case_of
from sm12x_plugin.checkpoint.quantization import Format, Scheme
from sm12x_plugin.core import tuning
from sm12x_plugin.engines.vllm import baselines, linear
from sm12x_plugin.policy.layers import LinearLayer, MoeLayer
from sm12x_plugin.policy.rivals import Rival
from tests.measuring import fake_card
from tests.support.tunings import path_here, record_faster
from tests.support.vllm_layers import KEYS, chosen

pytestmark = pytest.mark.usefixtures("worker", "cache")

BLOCK = Scheme(Format.FP8_BLOCK, (128, 128))
EXPERTS, DENSE = MoeLayer(4, 2, 128, 128, BLOCK), LinearLayer("o", 128, 256, BLOCK)
AUTO, OURS = Rival("vllm", "auto"), "Sm12xExperts"


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    """Without a card, vLLM quantizes in plain torch."""
    fake_card(monkeypatch)
    config_of = baselines.config_of
    monkeypatch.setattr(baselines, "config_of", lambda folder, _: config_of(folder, "none"))
    monkeypatch.setattr(linear.trust, "checked", {})


def timed(layer, backend="auto"):
    return jobs.time_peer(layer, baselines.__name__, backend, [(2, "uniform")])


@pytest.mark.parametrize(
    "layer",
    [
        EXPERTS._replace(limit=1.0),
        EXPERTS._replace(scheme=Scheme(Format.FP8_CHANNEL), activation="gelu_tanh"),
        EXPERTS._replace(scheme=Scheme(Format.FP8_STATIC)),
        EXPERTS._replace(scheme=Scheme(Format.MXFP4), limit=10.0),
        EXPERTS._replace(scheme=Scheme(Format.MXFP8)),
        DENSE._replace(scheme=BLOCK._replace(block=(64, 64))),
    ],
    ids=lambda layer: case_of(layer).name,
)
def test_a_peer_gets_the_very_layer_that_ours_does(layer, monkeypatch):
    """Ours is the one kernel that runs here, so it plays the peer behind vLLM's loader."""
    monkeypatch.setenv("SM12X_OPS", "moe,linear")
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", _static_quant)
    result = timed(layer)
    assert result[0].startswith("Sm12x") and result.worst_error < 0.02, result


def _static_quant(values, scale):
    return (values.float() / scale).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize(
    ("layer", "backend", "kernel"),
    [
        (EXPERTS, "triton", "TritonExperts"),
        (DENSE, "triton", "TritonFp8Block"),
        (DENSE, "cutlass", "CutlassFp8Block"),
    ],
)
def test_a_backend_gives_vllms_own_kernel(layer, backend, kernel, monkeypatch):
    monkeypatch.setenv("SM12X_OPS", jobs.ENVIRONMENT["SM12X_OPS"])
    copies = [case_of(layer).weights(torch.Generator()) for _ in range(2)]
    name, runs = baselines.load(layer, copies, backend)
    assert name.startswith(kernel) and len(runs) == 2 and backend in baselines.backends(layer)


def test_a_backend_that_cannot_take_the_layer_gives_vllms_reason():
    assert "does not support" in timed(EXPERTS, "flashinfer_cutlass").reason


@pytest.mark.parametrize("scheme", KEYS)
def test_experts_are_left_to_a_kernel_that_was_faster(scheme, cache, log, monkeypatch):
    record_faster(AUTO, f"moe E=256 k=8 H=7168 I=2048 {scheme}")
    cache()
    assert [other for other in KEYS if chosen(other) != OURS] == [scheme]
    assert chosen(scheme, inner=1024) == OURS
    assert any("sm12x tune measured Theirs 1.25x as fast" in line for line in log())
    monkeypatch.setenv("SM12X_OPS", "moe")
    assert chosen(scheme) == OURS


def test_not_to_another_releases_kernel_or_one_that_would_requantize(cache):
    record_faster(AUTO, "moe E=256 k=8 H=7168 I=2048 block", "DeepGemmExperts")
    older = "vllm 0.1.0 auto: moe E=256 k=8 H=7168 I=2048 channel"
    tuning.save(path_here(), {}, {older: tuning.FasterPeer("Theirs", 2)})
    cache()
    assert chosen("block") == chosen("channel") == OURS


def test_a_dense_layer_is_left_inside_the_op(cache, log, monkeypatch):
    """vLLM's cache of compiled graphs knows nothing of tuning, so the class must not change."""
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(_custom_ops, "cutlass_scaled_mm", lambda a, b, *_: torch.zeros(2, 128))
    record_faster(Rival("vllm", "cutlass"), case_of(DENSE).name)
    tuning.save(path_here(), {case_of(other := DENSE._replace(k=128)).name: []}, {})
    cache()
    assert timed(DENSE).reason.startswith("Sm12xLinearKernel gives wrong numbers")
    assert timed(other).worst_error < 0.02
    left, tuned, checked = log()
    assert "vLLM's own kernel runs this layer: sm12x tune measured Theirs" in left
    assert str(path_here()) in tuned and "K=128" in checked
