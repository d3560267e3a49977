"""Builds vLLM's own layers for each checkpoint format, on the fake card of this process."""

from importlib import metadata
from types import SimpleNamespace

import torch

from sm12x_plugin.checkpoint import files
from tests.engines.contracts import files_parsed
from tests.engines.processes import or_error, plugin
from tests.engines.vllm.gate_probe import fake_torch_card, without_humming_setup


def survey(folders, settings=(False, True)):
    """The kernel that each layer ends on: {(format, layer, plugin enabled): name or error}."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    from sm12x_plugin.engines.vllm.baselines import config_of

    fake_torch_card()
    parallel_state._TP = SimpleNamespace(rank_in_group=0, world_size=1)
    picks = {}
    for name, folder in folders.items():
        config = or_error(config_of, folder)
        for enabled in settings:
            for layer, build in (("moe", _experts), ("dense", _dense)):
                if isinstance(config, str):
                    picks[name, layer, enabled] = config
                    continue
                torch.set_default_dtype(config.model_config.dtype)
                with plugin(enabled), set_current_vllm_config(config), torch.device("meta"):
                    picks[name, layer, enabled] = or_error(build, config)
    return picks


def survey_without_the_plugin(folders):
    return survey(folders, settings=[False]), files_parsed()


def survey_of_an_untested_release(folders):
    """The installed one, under the number of a bug-fix release. Also returns the warnings."""
    from sm12x_plugin.engines.vllm.enable import installer

    real, lines = metadata.version, []
    later = f"{real('vllm').rpartition('.')[0]}.99"
    metadata.version = lambda name: later if name == "vllm" else real(name)
    installer.log = lambda level, line: lines.append(line)
    return survey(folders, settings=[True]), lines


def _experts(config):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    model = files.load(config.model_config.model).model
    config.compilation_config.static_forward_context.clear()
    layer = FusedMoEFactory(
        model.experts.number,
        model.experts.top_k,
        model.hidden,
        model.experts.inner,
        params_dtype=config.model_config.dtype,
        quant_config=config.quant_config,
        swiglu_limit=getattr(config.model_config.hf_text_config, "swiglu_limit", None),
        dp_size=1,
        pcp_size=1,
        prefix="model.layers.1.mlp.experts",
    )
    return layer.routed_experts.quant_method.experts_cls.__name__


def _dense(config):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    with without_humming_setup():
        layer = ReplicatedLinear(
            1024,
            512,
            bias=False,
            quant_config=config.quant_config,
            prefix="model.layers.1.self_attn.o_proj",
            disable_tp=True,
        )
    method = getattr(layer, "scheme", layer.quant_method)
    kernels = (type(value).__name__ for value in vars(method).values())
    return next(name for name in kernels if name.endswith("Kernel"))
