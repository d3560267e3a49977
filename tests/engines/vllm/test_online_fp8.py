"""Doctor's offer to quantize an NVFP4 checkpoint's 16-bit layers, taken up in real vLLM."""

import json
import shlex

import pytest
import torch
from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

from sm12x_plugin.doctor import online_fp8
from sm12x_plugin.doctor.dry_run.outcome import Layer
from sm12x_plugin.engines.vllm import compat, standalone
from sm12x_plugin.engines.vllm.ops import block_linear
from sm12x_plugin.policy.memory import GIB
from tests.engines.doctor import ask, ask_about
from tests.formats import write_format
from tests.layers import mean_relative_error
from tests.support import real_sizes


def test_a_merged_layer_is_quantized_as_it_loads_and_runs_on_our_kernel(
    enabled, tmp_path, monkeypatch
):
    stated = dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["*self_attn*"])
    folder = write_format(tmp_path, "modelopt-nvfp4", quantization_config=stated)
    config = standalone.config_of(folder, "none")
    prefix = "model.layers.1.self_attn.fused_qkv_a_proj"
    layers = Layer(prefix, "dense", "unquantized", "torch"), Layer("experts", "moe", "NVFP4", "")
    (offer,) = online_fp8.offer(layers)
    config.model_config = compat.EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        quantization_config=json.loads(shlex.split(offer.remedy)[-1]),
    ).create_model_config()
    quantization = config._get_quantization_config(config.model_config, config.load_config)
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(n, 256, generator=generator).bfloat16() for n in (192, 3))
    with standalone.as_worker(config), torch.compiler.set_stance("force_eager"):
        layer = DeepSeekV2FusedQkvAProjLinear(256, [128, 64], quantization, prefix)
        for shard, part in enumerate(weight.split(128)):
            layer.weight.weight_loader(layer.weight, part, shard)
        layer.quant_method.process_weights_after_loading(layer)
    assert layer.weight.dtype == torch.float8_e4m3fn and block_linear.SERVER.layers
    # Each operand is rounded to three bits of mantissa.
    assert 0.01 < mean_relative_error(layer(x)[0], x.float() @ weight.float().T) < 0.05


@pytest.mark.newest
@pytest.mark.exhaustive
def test_in_a_whole_model_it_changes_the_layers_that_doctor_counted(tmp_path):
    plain = ask(real_sizes.write_model(tmp_path, "v3.2-nvfp4"), "--tp", 8)
    offer = plain.said("advice")["unquantized-dense-layers"]
    assert "quantization" not in plain.command, "it is lossy"
    assert f"save {61 * (2112 * 7168 + 3072 * 1536) / GIB:.2f} GiB of that, at a loss" in offer
    online = ask_about(f"{plain.command} {offer[offer.index(online_fp8.FLAG) :]}")
    assert online.verdict == "starts" and len(online.taken) == len(plain.taken) + 1
    assert plain.gibibytes("weight") - online.gibibytes("weight") == pytest.approx(1.13, abs=0.05)
    assert "unquantized-dense-layers" not in online.said()
