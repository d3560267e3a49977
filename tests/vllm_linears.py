"""Ask real vLLM to build and load a linear layer."""

from types import SimpleNamespace
from unittest import mock

import torch
from transformers import DeepseekV3Config
from vllm.config import CompilationConfig, KernelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.conftest import ON_GPU
from tests.formats import CHANGES
from tests.layers import DEVICE


def load(call, checkpoint="block", backend="auto", before_processing=lambda layer: None):
    options = CHANGES[checkpoint]["quantization_config"]
    config = VllmConfig(
        kernel_config=KernelConfig(linear_backend=backend),
        # Without a card, the input is quantized in plain torch.
        compilation_config=CompilationConfig(custom_ops=["all" if ON_GPU else "none"], mode=0),
    )
    hf_config = DeepseekV3Config(quantization_config=options)
    config.model_config = SimpleNamespace(
        dtype=torch.bfloat16, hf_config=hf_config, hf_text_config=hf_config
    )
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        DEVICE,
        _one_rank(),
    ):
        layer = ReplicatedLinear(
            call.shape.k,
            call.shape.n,
            bias=call.bias is not None,
            return_bias=False,
            quant_config=get_quantization_config(options["quant_method"]).from_config(
                dict(options)
            ),
            prefix="proj",
            disable_tp=True,
        )
        for name, parameter in layer.named_parameters():
            parameter.weight_loader(parameter, getattr(call, name.removesuffix("_inv"))[0])
        before_processing(layer)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def _one_rank():
    return mock.patch.object(parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=1))


def kernel_of(layer):
    return getattr(layer, "scheme", layer.quant_method).fp8_linear
