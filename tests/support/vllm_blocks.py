"""Ask real vLLM to build and load DeepSeek's MoE module."""

import contextlib
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context

from sm12x_plugin.engines.vllm import standalone
from tests.conftest import ON_GPU
from tests.formats import write_format
from tests.layers import DEVICE
from tests.support.blocks import sizes_of

PREFIX = "model.layers.1.mlp"


def config_for(spec, **changes):
    name = "v4-flash" if spec.format.is_mx else "block"
    with tempfile.TemporaryDirectory() as root:
        folder = write_format(Path(root), name, **sizes_of(spec))
        return standalone.config_of(folder, "all" if ON_GPU else "none", **changes)


def _build(config, spec, **options):
    if not spec.format.is_mx:
        from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

        sizes = config.model_config.hf_config, config.parallel_config
        return DeepseekV2MoE(*sizes, config.quant_config, prefix=PREFIX, **options)
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4MoE

    hashed = 2 if spec.router.table_rows else 0
    return DeepseekV4MoE(config, PREFIX, num_hash_layers=hashed, **options)


def _fill(module, weights):
    router, experts, shared = weights
    gate, mlp = module.gate, module.shared_experts
    gate.weight.data.copy_(router.weight)
    for name, tensor in (("e_score_correction_bias", router.bias), ("tid2eid", router.table)):
        if tensor is not None:
            getattr(gate, name).data.copy_(tensor)
    standalone.fill_experts(module.experts.routed_experts, experts)
    for layer, values, scale in (
        (mlp.gate_up_proj, shared.w13, shared.w13_scale),
        (mlp.down_proj, shared.w2, shared.w2_scale),
    ):
        for name, parameter in layer.named_parameters():
            parameter.weight_loader(parameter, (scale if "scale" in name else values)[0])


def load_block(weights, config=None, rank=0, ranks=1, before_processing=None, **options):
    """Returns the model's module, and a function that runs a batch through it on this rank."""
    config = config or config_for(weights.spec)
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    group.device_group = SimpleNamespace(size=lambda: ranks)
    alone = SimpleNamespace(rank_in_group=0, world_size=1)
    groups = mock.patch.multiple(parallel_state, _EP=group, _DP=alone, _PCP=alone)
    with standalone.as_worker(config, rank, ranks), groups:
        with DEVICE:
            module = _build(config, weights.spec, reduce_results=False, **options)
        _fill(module, weights)
        if before_processing:
            before_processing(module)
        for layer in module.modules():
            if (method := getattr(layer, "quant_method", None)) is not None:
                method.process_weights_after_loading(layer)
        module.experts.process_weights_after_loading()
        layers = dict(config.compilation_config.static_forward_context)

    @contextlib.contextmanager
    def context(padding=None):
        config.compilation_config.static_forward_context.update(layers)
        with torch.no_grad(), set_forward_context(None, config, is_padding=padding):
            yield

    def run(batch, forward=module):
        with context(batch.padding):
            return forward(batch.x, *([] if batch.token_ids is None else [batch.token_ids]))

    run.context = context
    return module, run
