"""One rank's share of a MoE layer, through real vLLM's quantization method and weight loader."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

from tests.formats import expert_tensors, write_format


def config_of(folder, **parallel):
    model = EngineArgs(model=str(folder), skip_tokenizer_init=True).create_model_config()
    config = VllmConfig(parallel_config=ParallelConfig(**parallel))
    config.model_config = model
    config.quant_config = VllmConfig._get_quantization_config(model, config.load_config)
    return config


def load(whole, name, top_k=2, rank=0, ranks=1, expert_parallel=False, backend="auto"):
    """`name` is one of `tests.formats.CHANGES`."""
    with tempfile.TemporaryDirectory() as root:
        config = config_of(write_format(Path(root), name), enable_expert_parallel=expert_parallel)
    config.kernel_config.moe_backend = backend
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    count, _, hidden, inner, *_ = whole.shape(top_k)
    with mock.patch.object(parallel_state, "_TP", group), set_current_vllm_config(config):
        with torch.device(whole.w2.device):
            layer = FusedMoEFactory(
                count,
                top_k,
                hidden,
                inner,
                params_dtype=torch.bfloat16,
                quant_config=config.quant_config,
                swiglu_limit=whole.activation.limit,
                dp_size=1,
                pcp_size=1,
                prefix="model.layers.1.mlp.experts",
            ).routed_experts
        for parameter, tensor, shard, expert in expert_tensors(whole, name, layer):
            weights = getattr(layer, parameter)
            weights.weight_loader(weights, tensor, parameter, shard, expert)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def experts_of(layer):
    return layer.quant_method.moe_kernel.fused_experts


def forward(layer, batch):
    return layer.quant_method.apply(layer, *batch, shared_experts=None, shared_experts_input=None)
