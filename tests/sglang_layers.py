"""Runs a MoE layer through real SGLang's runner, or its loader and its whole layer."""

import tempfile
from pathlib import Path

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend

from tests.formats import expert_tensors, write_format


def load(whole, name, top_k=2, rank=0, ranks=1, **options):
    """One rank's FusedMoE. `name` is one of `tests.formats.CHANGES`."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.model_loader.loader import _get_quantization_config
    from sglang.srt.runtime_context import get_parallel

    with tempfile.TemporaryDirectory() as root:
        model = ModelConfig(str(write_format(Path(root), name)))
        quantization = _get_quantization_config(model, LoadConfig())
    parallel = dict(moe_ep_size=1, moe_ep_rank=0)
    for group in ("tp", "attn_tp", "moe_tp"):
        parallel |= {f"{group}_size": ranks, f"{group}_rank": rank}
    count, _, hidden, inner, *_ = whole.shape(top_k)
    with get_parallel().override(**parallel):
        with torch.device(whole.w2.device):
            layer = FusedMoE(
                num_experts=count,
                hidden_size=hidden,
                intermediate_size=inner,
                layer_id=1,
                top_k=top_k,
                params_dtype=torch.bfloat16,
                quant_config=quantization,
                prefix="model.layers.1.mlp.experts",
                swiglu_limit=whole.activation.limit,
                **options,
            )
        for parameter, tensor, shard, expert in expert_tensors(whole, name, layer):
            layer.weight_loader(getattr(layer, parameter), tensor, parameter, shard, expert)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def forward(layer, batch):
    routing = StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
    dispatched = StandardDispatchOutput(batch.x.clone(), None, routing)
    return layer.quant_method.apply(layer, dispatched).hidden_states


def runner_for(layer, top_k, quant=(), **config):
    """A function that runs a batch. `quant` and `config` change SGLang's two descriptions."""
    experts, hidden, inner = layer.w2.shape
    fields = dict(
        num_experts=experts,
        num_local_experts=experts,
        hidden_size=hidden,
        intermediate_size_per_partition=inner,
        top_k=top_k,
    )
    runner = MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig(**fields | config))
    weights = dict(
        w13_weight=layer.w13.contiguous(),
        w2_weight=layer.w2.contiguous(),
        use_fp8_w8a8=True,
        per_channel_quant=layer.block is None and layer.per_token,
        w13_scale=layer.w13_scale,
        w2_scale=layer.w2_scale,
        a13_scale=layer.a1_scale,
        a2_scale=layer.a2_scale,
        block_shape=layer.block and list(layer.block),
    )
    quant_info = TritonMoeQuantInfo(**weights | dict(quant))

    def run(batch):
        routing = StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
        dispatched = StandardDispatchOutput(batch.x, None, routing)
        return runner.run(dispatched, quant_info).hidden_states

    return run
