"""SGLang's own layers outside a server, built and loaded as a scheduler does it."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from sm12x_plugin.engines.stand_in import EXPERTS_PREFIX, expert_tensors
from sm12x_plugin.linear.call import Call
from sm12x_plugin.moe.layer import Batch, Layer

_until_exit = contextlib.ExitStack()


def resolve(folder: Path, *flags: str) -> Any:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    server_args = prepare_server_args(["--model-path", str(folder), *flags])
    server_args.resolve_once()
    return server_args


def become_scheduler(folder: Path, *flags: str) -> None:
    """SGLang's settings are the process's, and the last that were published hold."""
    # A scheduler has imported the layers by the time that it loads plugins.
    import sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe
    import sglang.srt.layers.quantization  # noqa: F401
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization import fp4_utils, fp8_utils
    from sglang.srt.runtime_context import get_parallel, publish

    _until_exit.close()
    publish(resolve(folder, *flags), role="scheduler")
    # One rank has no group. SGLang's kernel asks for it, for symmetric memory that is off.
    _until_exit.enter_context(get_parallel().override(tp_group=None))
    initialize_moe_config()
    fp8_utils.initialize_fp8_gemm_config()
    fp4_utils.initialize_fp4_gemm_config()


def quantization_of(folder: Path) -> Any:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.loader import _get_quantization_config

    return _get_quantization_config(ModelConfig(str(folder)), LoadConfig())


def load_experts(
    quantization: Any, whole: Layer, top_k: int, rank: int = 0, ranks: int = 1, **options: Any
) -> Any:
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.runtime_context import get_parallel

    parallel = dict(moe_ep_size=1, moe_ep_rank=0)
    for group in ("tp", "attn_tp", "moe_tp"):
        parallel |= {f"{group}_size": ranks, f"{group}_rank": rank}
    count, _, hidden, inner, *_ = whole.shape(top_k)
    with get_parallel().override(**parallel):
        with whole.w2.device:
            module = FusedMoE(
                num_experts=count,
                hidden_size=hidden,
                intermediate_size=inner,
                layer_id=1,
                top_k=top_k,
                params_dtype=torch.bfloat16,
                quant_config=quantization,
                prefix=EXPERTS_PREFIX,
                swiglu_limit=whole.activation.limit,
                **{"activation": whole.activation.name} | options,
            )
        for name, tensor, shard, expert in expert_tensors(whole, module):
            module.weight_loader(getattr(module, name), tensor, name, shard, expert)
        module.quant_method.process_weights_after_loading(module)
    return module


def forward(module: Any, batch: Batch) -> torch.Tensor:
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    routing = StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
    # Some runners empty the tensor that they are given, to free it early.
    x = batch.x.clone() if module.moe_runner_config.inplace else batch.x.detach()
    return module.quant_method.apply(module, StandardDispatchOutput(x, None, routing)).hidden_states


def load_linear(quantization: Any, call: Call) -> Any:
    from sglang.srt.layers.linear import ReplicatedLinear

    with call.weight.device:
        module = ReplicatedLinear(
            call.shape.k,
            call.shape.n,
            bias=False,
            params_dtype=torch.bfloat16,
            quant_config=quantization,
            prefix="proj",
        )
    module.weight.data.copy_(call.weight[0])
    module.weight_scale_inv.data.copy_(call.weight_scale[0])
    module.quant_method.process_weights_after_loading(module)
    return module
