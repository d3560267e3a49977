"""The trained model in NVFP4, against float32 transformers on the dequantized weights."""

import contextlib
import json
import shlex

import pytest

from sm12x_plugin.doctor import online_fp8
from sm12x_plugin.doctor.dry_run.outcome import UNQUANTIZED, Layer
from tests.gpu import trained
from tests.gpu.judge import MOST_ERROR
from tests.gpu.vllm.server import Vllm

ON = "--plugin", "sm12x"


def doctors_offer(model):
    """The flag for the 16-bit layers. Doctor's own dry run would need FlashInfer on this host."""
    ignored = json.loads((model / "config.json").read_text())["quantization_config"]["ignore"]
    layers = [Layer(name, "dense", UNQUANTIZED, "") for name in ignored]
    (trap,) = online_fp8.offer([*layers, Layer("experts", "moe", "NVFP4", "")])
    return shlex.split(trap.remedy)[-2:]


@pytest.fixture(scope="module")
def model(trained_model, tmp_path_factory):
    return trained.in_nvfp4(trained_model, tmp_path_factory.mktemp("nvfp4") / "model")


@pytest.fixture(scope="module")
def servers(model):
    root, ours = model.parent, trained.WITH_16_BIT_ACTIVATIONS
    offered = doctors_offer(model)
    marlin = "--moe-backend", "marlin", "--linear-backend", "marlin"
    servers = {
        "stock": Vllm(model, root / "stock.log", *marlin),
        "ours": Vllm(model, root / "ours.log", *ON, **ours),
        "in FP8": Vllm(model, root / "fp8.log", *ON, *offered, **ours),
        "faulty": Vllm(trained.with_a_fault(model, root / "faulty"), root / "log", *ON, **ours),
    }
    with contextlib.ExitStack() as stack:
        for server in servers.values():
            stack.callback(server.close)
        yield servers


@pytest.fixture(scope="module")
def ratios(servers, model):
    return trained.judge(model).ratios_to_stock(servers)


def test_the_plugin_is_as_close_to_float32_as_marlin(servers, ratios):
    assert max(ratios("ours")) <= MOST_ERROR < min(ratios("faulty"))
    servers["ours"].assert_log_shows("NVFP4 MoE .* runs on", "NVFP4 linear .* runs on")


def test_what_fp8_costs_in_the_16_bit_layers(servers, ratios):
    assert max(ratios("in FP8")) < min(ratios("faulty"))
    servers["in FP8"].assert_log_shows("runs on the plugin's kernels")
