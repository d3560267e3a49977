"""vLLM's own layers outside a server, built and loaded as a worker does it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.engines.stand_in import EXPERTS_PREFIX, expert_tensors
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.linear.call import Call
from sm12x_plugin.moe.layer import Batch, Layer


def config_of(folder: Path, custom_ops: str | None = None, **parallel: Any) -> Any:
    """`custom_ops` is for layers that are to run without torch.compile."""
    model = compat.EngineArgs(model=str(folder), skip_tokenizer_init=True).create_model_config()
    uncompiled = {"custom_ops": [custom_ops], "mode": 0} if custom_ops else {}
    config = compat.VllmConfig(
        parallel_config=compat.ParallelConfig(**parallel),
        compilation_config=compat.CompilationConfig(**uncompiled),
    )
    config.model_config = model
    config.quant_config = compat.VllmConfig._get_quantization_config(model, config.load_config)
    return config


@contextlib.contextmanager
def as_worker(config: Any, rank: int = 0, ranks: int = 1) -> Iterator[None]:
    """A layer asks its group only for these two numbers, until it has to communicate."""
    group = compat.parallel_state._TP
    compat.parallel_state._TP = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    try:
        with compat.set_current_vllm_config(config), compat.set_default_torch_dtype(torch.bfloat16):
            yield
    finally:
        compat.parallel_state._TP = group
        config.compilation_config.static_forward_context.clear()


def load_experts(config: Any, whole: Layer, top_k: int) -> Any:
    count, _, hidden, inner, *_ = whole.shape(top_k)
    with whole.w2.device:
        module = compat.FusedMoEFactory(
            count,
            top_k,
            hidden,
            inner,
            params_dtype=torch.bfloat16,
            quant_config=config.quant_config,
            activation=whole.activation.name,
            swiglu_limit=whole.activation.limit,
            dp_size=1,
            pcp_size=1,
            prefix=EXPERTS_PREFIX,
        ).routed_experts
    for name, tensor, shard, expert in expert_tensors(whole, module):
        parameter = getattr(module, name)
        parameter.weight_loader(parameter, tensor, name, shard, expert)
    module.quant_method.process_weights_after_loading(module)
    return module


def experts_of(module: Any) -> Any:
    return module.quant_method.moe_kernel.fused_experts


def forward(module: Any, batch: Batch) -> torch.Tensor:
    return module.quant_method.apply(module, *batch, shared_experts=None, shared_experts_input=None)


def fill_linear(quant_config: Any, call: Call) -> Any:
    """A layer that holds the call's weights, and is still to process them."""
    with call.weight.device:
        module = compat.ReplicatedLinear(
            call.shape.k,
            call.shape.n,
            bias=call.bias is not None,
            return_bias=False,
            quant_config=quant_config,
            prefix="proj",
            disable_tp=True,
        )
    for name, parameter in module.named_parameters():
        parameter.weight_loader(parameter, getattr(call, name.removesuffix("_inv"))[0])
    return module


def linear_kernel_of(module: Any) -> Any:
    return getattr(module, "scheme", module.quant_method).fp8_linear
