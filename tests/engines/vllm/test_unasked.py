"""b12x and FlashInfer as third candidates. The clock is made up, and so are their binaries."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.b12x import B12xExperts
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmFP4Experts
from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import FlashInferExperts
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import MXFP4
from sm12x_plugin.core.layers import LinearSpec, MoeSpec
from sm12x_plugin.engines import race
from sm12x_plugin.engines.vllm import baselines, compat, linear, unasked
from sm12x_plugin.engines.vllm.baselines import linear_kernel_of
from sm12x_plugin.linear.reference import reference_linear
from tests.measuring import InThisProcess, fake_race
from tests.support.linears import exact_call
from tests.support.tunings import path_here, record
from tests.support.vllm_layers import moe_config
from tests.support.vllm_linears import load

pytestmark = pytest.mark.usefixtures("worker", "cache")

DENSE, ANOTHER = LinearSpec(128, 128), LinearSpec(256, 128)


@pytest.mark.parametrize(
    ("b12x", "flashinfer", "prebuilt", "expected"),
    [
        (1.5, 1.2, "1.0", B12xExperts),
        (1.5, 1.6, "1.0", FlashInferExperts),
        (1.2, 1.6, None, DeepGemmFP4Experts),
        (1.2, 1.2, "1.0", DeepGemmFP4Experts),
    ],
)
def test_the_fastest_gets_the_experts(monkeypatch, cache, b12x, flashinfer, prebuilt, expected):
    for experts in (B12xExperts, FlashInferExperts, DeepGemmFP4Experts):
        monkeypatch.setattr(experts, "_supports_current_device", lambda: True)
    monkeypatch.setattr(unasked, "version_of", {"flashinfer-jit-cache": prebuilt}.get)
    layer = MoeSpec(256, 8, 7168, 2048, MXFP4)
    record(layer, compat.ENGINE.sharing("deep_gemm"), (0.5, 2))
    for backend, ratio in (("b12x", b12x), ("flashinfer_cutlass", flashinfer)):
        record(layer, compat.ENGINE.baseline(backend, backend), (ratio, ratio))
    cache()
    with set_current_vllm_config(VllmConfig()):
        ours = Mxfp4MoEMethod(moe_config())
        assert ours.experts_cls is expected
        if expected is FlashInferExperts:
            asked = moe_config()
            asked.moe_backend = "flashinfer_cutlass"
            assert ours.mxfp4_backend is Mxfp4MoEMethod(asked).mxfp4_backend


@pytest.fixture
def dense(monkeypatch):
    """Set the clock's `speeds`, by backend. It lists the `workers`, and what each one loaded."""
    clock = fake_race(monkeypatch)
    clock.workers = []

    class Worker(InThisProcess):
        def __init__(self, environment):
            clock.workers.append([])

    def load_made_up(layer, copies, backend):
        clock.workers[-1].append((layer, backend))
        clock.theirs = lambda _: 10 / clock.speeds[backend]
        if not clock.speeds[backend]:
            raise TimeoutError("it hangs")
        return [
            (backend, lambda batch, w=w: reference_linear(w.on(batch), torch.bfloat16))
            for w in copies
        ]

    monkeypatch.setattr(race, "Worker", Worker)
    monkeypatch.setattr(race.Serving, "sizes", [1, 2])
    monkeypatch.setattr(baselines, "load", load_made_up)
    monkeypatch.setattr(unasked, "dense_specs", lambda *_: [DENSE, ANOTHER, LinearSpec(576, 128)])
    monkeypatch.setattr(compat.B12xFp8BlockLinearKernel, "is_supported", lambda *_: (True, None))
    monkeypatch.setattr(linear, "_try_block", lambda *_: None)
    return clock


def kernel_for(shape, **options):
    return linear_kernel_of(load(exact_call(shape, 1), **options))


def test_one_process_races_b12x_on_every_dense_shape_that_it_takes(dense, cache):
    dense.speeds = {"b12x": 1.02}
    for _ in ("the first start", "the next"):
        assert {type(kernel_for(shape)) for shape in (DENSE, ANOTHER)} == {linear.Sm12xLinearKernel}
        assert dense.workers == [[(DENSE, "b12x"), (ANOTHER, "b12x")]]
        cache()


@pytest.mark.newest
@pytest.mark.parametrize(("cutlass", "wins"), [(1.1, True), (1.18, False)])
def test_b12x_has_to_beat_vllms_own_choice_too(dense, cutlass, wins):
    dense.speeds, unraced = {"b12x": 1.2, "cutlass": cutlass}, tuning.fingerprint()
    assert isinstance(kernel_for(DENSE), compat.B12xFp8BlockLinearKernel) is wins
    assert dense.workers[1:] == [[(DENSE, "cutlass")]] and tuning.fingerprint() != unraced


def test_vllm_warms_b12x_up_and_wo_a_stays_deep_gemms(dense, monkeypatch):
    dense.speeds, laid_out, layers = {"b12x": 2, "cutlass": 1}, [], []
    monkeypatch.setattr(linear, "_lay_out_wo_a", lambda _, layer: laid_out.append(layer))
    kernel = kernel_for(DENSE, before_processing=layers.append)
    assert layers[0].b12x_warmup_provider is kernel and not laid_out
    kernel_for(DENSE, before_processing=lambda layer: setattr(layer, "is_bmm", True))
    assert [hasattr(layer, "b12x_warmup_provider") for layer in laid_out] == [False]


@pytest.mark.newest
def test_a_b12x_that_fails_is_tried_once_a_start(dense, log):
    dense.speeds = {"b12x": 0}
    assert {type(kernel_for(shape)) for shape in (DENSE, ANOTHER)} == {linear.Sm12xLinearKernel}
    assert [*filter(None, dense.workers)] == [[(DENSE, "b12x")]] and not tuning.read(
        path_here()
    ).timings
    assert ["was not raced against b12x" in line for line in log()] == [True, True]
