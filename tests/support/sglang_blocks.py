"""Ask real SGLang to build and load DeepSeek's MoE module."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

from sm12x_plugin.autotune.synthetic import expert_tensors
from sm12x_plugin.engines.sglang import standalone
from tests.formats import write_format
from tests.layers import DEVICE
from tests.support.blocks import sizes_of


def _quantization(spec):
    name = "v4-flash" if spec.format.is_mx else "block"
    with tempfile.TemporaryDirectory() as root:
        found = standalone.quantization_of(write_format(Path(root), name))
    if spec.shared.format.group == 32:
        found.weight_block_size, found.scale_fmt = [32, 32], "ue8m0"
    return found


def _fill(module, weights):
    router, experts, shared = weights
    gate, mlp = module.gate, module.shared_experts
    for parameter, tensor in (
        (gate.weight, router.weight),
        (gate.e_score_correction_bias, router.bias),
        (gate.e_score_correction_bias_vl, router.image_bias),
        (getattr(module.topk, "tid2eid", None), router.table),
    ):
        if tensor is not None:
            parameter.data.copy_(tensor)
    for name, tensor, shard, expert in expert_tensors(experts, module.experts):
        parameter = getattr(module.experts, name)
        parameter.weight_loader(parameter, tensor, name, shard, expert)
    for layer, values, scale in (
        (mlp.gate_up_proj, shared.w13, shared.w13_scale),
        (mlp.down_proj, shared.w2, shared.w2_scale),
    ):
        scale = scale.view(torch.float8_e8m0fnu) if scale.itemsize == 1 else scale
        for name, parameter in layer.named_parameters():
            parameter.weight_loader(parameter, (scale.float() if "scale" in name else values)[0])


def load_block(weights, rank=0, ranks=1, expert_parallel=False, **options):
    """Returns the model's module, and a function that runs a batch through it on this rank."""
    spec, router = weights.spec, weights.router.spec
    config = SimpleNamespace(
        **sizes_of(spec),
        model_type="deepseek_v41" if router.image_tokens else "deepseek_v3",
        hidden_act="silu",
        num_hash_layers=2 * bool(router.table_rows),
        image_token_id=router.image_tokens.start,
    )
    options |= dict(is_deepseek_v4=spec.format.is_mx, vl_correction_bias=bool(router.image_tokens))
    quantization = _quantization(spec)
    with standalone.as_rank(rank, ranks, expert_parallel):
        with DEVICE, set_default_torch_dtype(torch.bfloat16):
            module = DeepseekV2MoE(
                config, 1, quantization, "model.layers.1.mlp", reduce_results=False, **options
            )
        _fill(module, weights)
        for layer in module.modules():
            if (method := getattr(layer, "quant_method", None)) is not None:
                method.process_weights_after_loading(layer)

    @torch.no_grad()
    def run(batch, real_rows=None, **options):
        context = forward_context(ForwardContext(None, lambda: real_rows))
        with standalone.as_rank(rank, ranks, expert_parallel), context:
            return module(batch.x.clone(), input_ids_global=batch.token_ids, **options)

    return module, run
