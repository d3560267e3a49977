"""Ask real vLLM to choose or to build a MoE layer."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from sm12x_plugin.engines.vllm import standalone
from tests.formats import write_format

KEYS = {
    "block": (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym),
    "channel": (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym),
    "tensor": (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym),
    "static": (keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym),
}


def some_config():
    if get_current_vllm_config_or_none() is not None:
        return contextlib.nullcontext()
    return set_current_vllm_config(VllmConfig())


def moe_config(experts=256, top_k=8, hidden=7168, inner=2048, parallel=(), **changes):
    parallel_config = moe.FusedMoEParallelConfig.make_no_parallel()
    parallel_config = dataclasses.replace(parallel_config, **dict(parallel))
    fields = dict(
        num_experts=experts,
        num_logical_experts=experts,
        num_local_experts=experts // parallel_config.ep_size,
        experts_per_token=top_k,
        hidden_dim=hidden,
        intermediate_size=inner,
        in_dtype=torch.bfloat16,
        activation=MoEActivation.SILU,
        routing_method=moe.RoutingMethodType.DeepSeekV3,
        moe_parallel_config=parallel_config,
        device="cuda:0",
    )
    return moe.FusedMoEConfig(**fields | changes)


def chosen(format="block", **changes):
    """The name of the experts class that vLLM picks. `format` may be a pair of keys."""
    with some_config():
        pair = KEYS.get(format, format)
        return oracle.select_fp8_moe_backend(moe_config(**changes), *pair)[1].__name__


def modular_kernel(layer, top_k, dtype=torch.bfloat16, activation=MoEActivation.SILU, **changes):
    """A layer as vLLM would serve it: its experts object, and a function that runs a batch."""
    shape = layer.spec(top_k)
    experts = shape.global_experts or shape.experts
    channel = layer.format.block is None and layer.w2_scale.dim() > 1
    format = "block" if layer.format.block else "channel" if channel else "tensor"
    with some_config():
        config = moe_config(
            experts,
            top_k,
            shape.hidden,
            shape.inner,
            in_dtype=dtype,
            activation=activation,
            **changes,
        )
        backend, experts_class = oracle.select_fp8_moe_backend(config, *KEYS[format])
        quant_config = oracle.make_fp8_moe_quant_config(
            backend,
            layer.w13_scale,
            layer.w2_scale,
            layer.a1_scale,
            layer.a2_scale,
            block_shape=list(layer.format.block) if layer.format.block else None,
            per_act_token_quant=channel,
            per_out_ch_quant=channel,
        )
        kernel = oracle.make_fp8_moe_kernel(quant_config, config, experts_class, backend)

    def run(batch, weight_on_input=False):
        return kernel.apply(
            batch.x,
            layer.w13,
            layer.w2,
            batch.topk_weights,
            batch.topk_ids,
            activation=activation,
            global_num_experts=experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=weight_on_input,
        )

    return kernel.fused_experts, run


def load(whole, name, top_k=2, rank=0, ranks=1, expert_parallel=False, backend="auto"):
    """`name` is one of `tests.formats.CHANGES`."""
    with tempfile.TemporaryDirectory() as root:
        folder = write_format(Path(root), name)
        config = standalone.config_of(folder, enable_expert_parallel=expert_parallel)
    config.kernel_config.moe_backend = backend
    with standalone.as_worker(config, rank, ranks):
        return standalone.load_experts(config, whole, top_k)


def config_of_at_most(tokens):
    config = VllmConfig()
    config.scheduler_config.max_num_batched_tokens = tokens
    return config
