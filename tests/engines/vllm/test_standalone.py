"""vLLM's kernels as `sm12x bench` loads them, and the layers that tuning leaves to them."""

import pytest
import torch
from vllm import _custom_ops
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from sm12x_plugin.autotune import jobs, timing
from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import FORMATS, FP8_BLOCKS, FP8_CHANNEL, FP8_STATIC, MXFP4, MXFP8
from sm12x_plugin.engines.vllm import compat, standalone
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.linear.args import Batch
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.engines import prepared
from tests.measuring import fake_card
from tests.support.tunings import path_here, record
from tests.support.vllm_layers import KEYS, chosen

pytestmark = pytest.mark.usefixtures("worker", "cache")

EXPERTS, DENSE = MoeSpec(4, 2, 128, 128), LinearSpec(128, 256)
AUTO, OURS = compat.ENGINE.identify("triton", "auto"), "Sm12xExperts"
V3 = MoeSpec(256, 8, 7168, 2048)


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    """Without a card, vLLM quantizes in plain torch."""
    fake_card(monkeypatch)
    config_of = standalone.config_of
    monkeypatch.setattr(standalone, "config_of", lambda folder, _: config_of(folder, "none"))


def timed(layer, backend="auto"):
    return jobs.time_baseline(layer, compat.ENGINE, backend, [(2, "uniform")])


@pytest.mark.newest
@pytest.mark.parametrize(
    "layer",
    [
        EXPERTS._replace(activation=Activation(limit=1.0)),
        pytest.param(
            EXPERTS._replace(format=FP8_CHANNEL, activation=Activation("gelu_tanh")),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(EXPERTS._replace(format=FP8_STATIC), marks=pytest.mark.exhaustive),
        pytest.param(
            EXPERTS._replace(format=MXFP4, activation=Activation(limit=10.0)),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(EXPERTS._replace(format=MXFP8), marks=pytest.mark.exhaustive),
        DENSE._replace(format=FP8_BLOCKS[64, 64]),
    ],
    ids=lambda layer: layer.key,
)
def test_a_baseline_gets_the_very_layer_that_ours_does(layer, monkeypatch):
    """Ours is the one kernel that runs here, so it plays the baseline behind vLLM's loader."""
    monkeypatch.setenv("SM12X_PREFER", "moe,linear")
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
    copies = [op_for(layer).weights(torch.Generator()) for _ in range(2)]
    (name, _), _ = standalone.load(layer, copies, backend)
    assert name.startswith(kernel) and backend in [
        row.name for row in compat.ENGINE.backends_for(layer)
    ]


def test_a_backend_that_cannot_take_the_layer_gives_vllms_reason():
    assert "does not support" in timed(EXPERTS, "flashinfer_cutlass").reason


@pytest.mark.parametrize("format", [format for format in KEYS if format != "tensor"])
def test_experts_are_left_to_a_kernel_that_was_faster(format, cache, log, monkeypatch):
    monkeypatch.setitem(vars(compat), "is_deep_gemm_e8m0_used", lambda: False)
    record(V3._replace(format=FORMATS[format]), AUTO)
    cache()
    assert [other for other in KEYS if chosen(other) != OURS] == [format]
    assert chosen(format, inner=1024) == OURS
    assert any("on this card, Theirs was 1.25x as fast" in line for line in log())
    monkeypatch.setenv("SM12X_PREFER", "moe")
    assert chosen(format) == OURS


def test_not_where_one_tokens_infinity_would_reach_the_others(cache):
    record(V3._replace(format=FORMATS["tensor"]), AUTO)
    cache()
    assert chosen("tensor") == OURS


def test_not_where_vllm_would_then_requantize(cache, monkeypatch):
    monkeypatch.setitem(vars(compat), "is_deep_gemm_e8m0_used", lambda: True)
    record(V3, AUTO)
    cache()
    assert chosen("block") == OURS


def test_a_measurement_moves_a_dense_layers_handover(cache, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(timing, "compare", lambda *_: None)  # Zeros mark CUTLASS's batches.
    monkeypatch.setattr(_custom_ops, "cutlass_scaled_mm", lambda a, *_: torch.zeros(len(a), 128))
    record(DENSE, compat.ENGINE.identify("cutlass", "cutlass"), (2, 0.5), (1, 256))
    cache()
    ((_, run),) = standalone.load(DENSE, [op_for(DENSE).weights(torch.Generator())], "auto")
    ran_ours = [run(Batch(torch.ones(n, 1, 256).bfloat16())).any() for n in (16, 17, 129)]
    assert ran_ours == [False, True, True]


def test_a_dense_layer_is_left_inside_the_op(cache, log, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(timing, "compare", lambda *_: None)
    monkeypatch.setattr(_custom_ops, "cutlass_scaled_mm", lambda a, b, *_: torch.zeros(2, 128))
    record(DENSE, compat.ENGINE.identify("cutlass", "cutlass"))
    tuning.save_plans(path_here(), {(other := DENSE._replace(k=128)).key: []})
    cache()
    assert timed(DENSE).reason.startswith("Sm12xLinearKernel gives wrong numbers")
    assert timed(other).worst_error < 0.02
    left, tuned, checked = log()
    assert "vLLM's own kernel runs this layer: on this card, Theirs" in left
    assert str(path_here()) in tuned and "K=128" in checked


@pytest.mark.newest
@prepared.each_layer
def test_prepares_weights_keep_the_inputs_spread(layer, monkeypatch):
    def load_dummy(module):
        DummyModelLoader(LoadConfig(load_format="dummy")).load_weights(module, None)

    prepared.assert_it_keeps_its_inputs_spread(standalone, load_dummy, layer, "auto", monkeypatch)
