"""Builds SGLang's own layers for each checkpoint format, on the fake card of this process."""

import os
from unittest import mock

import torch

from sm12x_plugin.checkpoint import files
from sm12x_plugin.engines.sglang import baselines, compat
from tests.engines.processes import or_error
from tests.engines.sglang.builder import kernel_name


def stock_choices(folders):
    """{(format, layer, "nothing"): name or error}. SGLang ignores the machine's compilers."""
    picks = {}
    for name, folder in folders.items():
        with mock.patch.dict(os.environ):  # SGLang sets its variables as it resolves.
            error = or_error(baselines.become_scheduler, folder)
            for layer, build in (("moe", _experts), ("dense", _dense)):
                picks[name, layer, "nothing"] = error or or_error(_name, build, folder)
    return picks


def _name(build, folder):
    quantization, model = baselines.quantization_of(folder), files.load(str(folder)).model
    with baselines.as_rank(), torch.device("meta"):
        return kernel_name(build(model, params_dtype=torch.bfloat16, quant_config=quantization))


def _experts(model, **options):
    experts, prefix = model.experts, "model.layers.1.mlp.experts"
    sizes = experts.number, model.hidden, experts.inner
    return compat.FusedMoE(*sizes, layer_id=1, top_k=experts.top_k, prefix=prefix, **options)


def _dense(model, **options):
    prefix = "model.layers.1.self_attn.o_proj"
    return compat.ReplicatedLinear(1024, 512, bias=False, prefix=prefix, **options)
