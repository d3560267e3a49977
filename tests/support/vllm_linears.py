"""Ask real vLLM to build and load a linear layer."""

from types import SimpleNamespace

import torch
from transformers import DeepseekV3Config
from vllm.config import CompilationConfig, KernelConfig, VllmConfig
from vllm.model_executor.layers.quantization import get_quantization_config

from sm12x_plugin.engines.vllm import standalone
from tests.conftest import ON_GPU
from tests.formats import CHANGES, RARER
from tests.layers import DEVICE


def load(call, checkpoint="block", backend="auto", before_processing=lambda layer: None):
    options = (CHANGES | RARER)[checkpoint]["quantization_config"]
    config = VllmConfig(
        kernel_config=KernelConfig(linear_backend=backend),
        # Without a card, the input is quantized in plain torch.
        compilation_config=CompilationConfig(custom_ops=["all" if ON_GPU else "none"], mode=0),
    )
    hf_config = DeepseekV3Config(quantization_config=options)
    config.model_config = SimpleNamespace(
        dtype=torch.bfloat16,
        hf_config=hf_config,
        hf_text_config=hf_config,
        quantization_config=None,
    )
    method = "modelopt_fp4" if "NVFP4" in options.get("quant_algo", "") else options["quant_method"]
    quantization = get_quantization_config(method).from_config(dict(options))
    with standalone.as_worker(config), DEVICE:
        layer = standalone.fill_linear(quantization, call)
        before_processing(layer)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def project(layer, x):
    """Through vLLM's own output projection, with its rotation at position 0, where it is none."""
    from vllm.models.deepseek_v4.nvidia.ops import o_proj

    tokens, groups, k = x.shape
    recipe, is_packed = o_proj.compute_fp8_einsum_recipe(layer.group)
    return o_proj.deep_gemm_fp8_o_proj(
        x.view(tokens, -1, 512), torch.zeros(tokens, dtype=torch.int64, device=DEVICE),
        (torch.arange(64, device=DEVICE) < 32).float()[None], layer, lambda z: z,
        n_groups=groups, heads_per_group=k // 512, nope_dim=448, rope_dim=64,
        o_lora_rank=layer.weight.numel() // (groups * k), einsum_recipe=recipe,
        tma_aligned_scales=is_packed,
    )  # fmt: skip
