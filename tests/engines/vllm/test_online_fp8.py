"""Doctor's offer to quantize an NVFP4 checkpoint's 16-bit layers, taken up in real vLLM."""

import json
import shlex

import pytest
import torch
from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

from sm12x_plugin.engines.vllm import baselines, compat, linear
from sm12x_plugin.policy.memory import GIB
from tests.engines import whole_model
from tests.engines.vllm.builder import build
from tests.formats import write_format
from tests.layers import mean_relative_error
from tests.support import real_sizes


def offer_for(folder, ranks):
    report = whole_model.ask_doctor("vllm", folder, "--gpu", "12.0", "--tp", ranks)
    (trap,) = (trap for trap in report["traps"] if trap["name"] == "unquantized-dense-layers")
    assert "quantization" not in report["command"], "it is lossy"
    return trap["problem"], shlex.split(trap["remedy"])[-2:]


def test_a_merged_layer_is_quantized_as_it_loads_and_runs_on_our_kernel(
    enabled, tmp_path, monkeypatch
):
    monkeypatch.setattr(linear.plans, "tables", {})
    stated = dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["*self_attn*"])
    folder = write_format(tmp_path, "modelopt-nvfp4", quantization_config=stated)
    config = baselines.config_of(folder, "none")
    config.model_config = compat.EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        quantization_config=json.loads(offer_for(folder, 1)[1][1]),
    ).create_model_config()
    quantization = config._get_quantization_config(config.model_config, config.load_config)
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(n, 256, generator=generator).bfloat16() for n in (192, 3))
    with baselines.as_worker(config), torch.compiler.set_stance("force_eager"):
        prefix = "model.layers.1.self_attn.fused_qkv_a_proj"
        layer = DeepSeekV2FusedQkvAProjLinear(256, [128, 64], quantization, prefix)
        for shard, part in enumerate(weight.split(128)):
            layer.weight.weight_loader(layer.weight, part, shard)
        layer.quant_method.process_weights_after_loading(layer)
    assert layer.weight.dtype == torch.float8_e4m3fn and linear.plans.tables
    # Each operand is rounded to three bits of mantissa.
    assert 0.01 < mean_relative_error(layer(x)[0], x.float() @ weight.float().T) < 0.05


@pytest.mark.newest
@pytest.mark.exhaustive
def test_in_a_whole_model_it_changes_the_layers_that_doctor_counted(on_eight_cards, tmp_path):
    folder = real_sizes.write_model(tmp_path, "v3.2-nvfp4")
    problem, flags = offer_for(folder, 8)
    command = ["vllm", "serve", str(folder), "--plugin", "sm12x", "-tp", "8"]
    plain, online = (on_eight_cards("12.0", build, command + more) for more in ([], flags))
    assert online.error is None, online.error
    assert online.rejected == [] and plain.kernels < online.kernels
    added = online.kernels - plain.kernels
    assert {(kernel.name, kernel.sizes) for kernel in added} == {
        ("Sm12xLinearKernel", (2112, 7168)),
        ("Sm12xLinearKernel", (3072, 1536)),
    }
    assert f"save {(plain.weight_bytes - online.weight_bytes) / GIB:.2f} GiB" in problem
