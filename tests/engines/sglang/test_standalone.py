"""SGLang's kernels as `sm12x bench` loads them, and the layers that tuning leaves to them."""

import json
import logging
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sm12x_plugin.autotune import jobs
from sm12x_plugin.checkpoint.model import describe
from sm12x_plugin.core.formats import FP8_CHANNEL, MXFP4
from sm12x_plugin.engines.sglang import compat, gates, standalone
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec, experts_spec
from tests.engines import prepared
from tests.engines.sglang.conftest import ReachedStockError
from tests.engines.sglang.test_linear import cutlass_calls, fp8_utils  # noqa: F401
from tests.formats import write_format
from tests.measuring import fake_card
from tests.support.sglang_launches import become_scheduler
from tests.support.tunings import record

EXPERTS, DENSE = MoeSpec(4, 2, 128, 128), LinearSpec(128, 256)
CHANNEL = EXPERTS._replace(format=FP8_CHANNEL)
TRITON = compat.ENGINE.identify("triton", "triton")


@pytest.fixture(autouse=True)
def _card(enabled, stock, cache, monkeypatch, tmp_path):
    """Each baseline publishes settings for the whole process, so the usual ones are put back."""
    fake_card(monkeypatch)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # It drops pytest's handler.
    with mock.patch.dict(os.environ):
        yield
    monkeypatch.setenv("SM12X_PLUGIN", "0")
    become_scheduler(write_format(tmp_path, "block"))


def timed(layer, backend="auto"):
    return jobs.time_baseline(layer, compat.ENGINE, backend, [(2, "uniform")])


@pytest.mark.newest
@pytest.mark.parametrize(
    "layer",
    [
        EXPERTS._replace(activation=Activation(limit=1.0)),
        pytest.param(CHANNEL._replace(activation=Activation("gelu")), marks=pytest.mark.exhaustive),
        pytest.param(
            EXPERTS._replace(format=MXFP4, activation=Activation(limit=10.0)),
            marks=pytest.mark.exhaustive,
        ),
        DENSE,
    ],
    ids=lambda layer: layer.key,
)
def test_a_baseline_gets_the_very_layer_that_ours_does(layer, monkeypatch):
    """Ours is the one kernel that runs here, so it plays the baseline behind SGLang's loader."""
    monkeypatch.setenv("SM12X_PREFER", "moe,linear")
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
    copies = [op_for(layer).weights(torch.Generator()) for _ in range(2)]
    (name, _), _ = standalone.load(layer, copies, backend)
    assert name == kernel and backend in compat.ENGINE.defaults_for(layer)


def test_a_backend_that_cannot_take_the_layer_gives_sglangs_reason():
    assert "DeepGEMM is not available" in timed(DENSE, "deep_gemm").reason


def test_experts_are_left_to_a_kernel_that_was_faster(cache, log, monkeypatch):
    record(CHANNEL, TRITON)
    cache()
    with pytest.raises(ReachedStockError):
        timed(CHANNEL)
    assert any("on this card, Theirs was 1.25x as fast" in line for line in log())
    assert timed(EXPERTS).worst_error < 0.02
    monkeypatch.setenv("SM12X_PREFER", "moe")
    compat.ENGINE.server.layers.clear()
    cache()
    assert timed(CHANNEL).worst_error < 0.02


def test_a_dense_layer_is_left_to_a_kernel_that_was_faster(cache, monkeypatch):
    kernel = "triton_w8a8_block_fp8_linear"

    def triton(*_):
        raise ReachedStockError

    monkeypatch.setattr(f"{compat.LAYERS}.quantization.fp8_utils.{kernel}", triton)
    layer = DENSE._replace(n=64)
    record(layer, TRITON)
    cache()
    with pytest.raises(ReachedStockError):
        timed(layer)


@pytest.mark.newest
@pytest.mark.parametrize(("nodes", "runner"), [(1, "triton"), (2, "flashinfer_mxfp4")])
def test_launchers_on_several_nodes_do_not_go_by_their_own_timings(
    nodes, runner, cache, tmp_path, monkeypatch
):
    # Only experts that cannot be shared by batch size are decided in the launcher.
    monkeypatch.setattr(gates, "SHARED_MXFP4", SimpleNamespace(why_off=lambda: "it has moved"))
    folder, flags = write_format(tmp_path / "v4", "v4-flash"), ["--tp-size", "2"]
    flags += ["--nnodes", "2", "--dist-init-addr", "127.0.0.1:1"] * (nodes - 1)
    model = describe(json.loads((folder / "config.json").read_text()))
    theirs = gates.mx_baseline("flashinfer_mxfp4", (12, 0))
    record(experts_spec(model, model.experts, 2), theirs, (0.5, 0.5))
    cache()
    assert standalone.resolve(folder, *flags).resolved_dict()["moe_runner_backend"] == runner


@pytest.mark.newest
@prepared.each_layer
def test_prepares_weights_keep_the_inputs_spread(layer, monkeypatch):
    load_dummy = compat.loader.initialize_dummy_weights
    backend = "triton" if layer.format.is_mx else "auto"
    prepared.assert_it_keeps_its_inputs_spread(standalone, load_dummy, layer, backend, monkeypatch)
