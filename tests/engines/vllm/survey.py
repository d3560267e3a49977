"""Builds vLLM's own layers for each checkpoint format, on the fake card of this process."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from sm12x_plugin.checkpoint import files
from tests.engines.contracts import files_parsed
from tests.engines.meta_device import without_values
from tests.engines.processes import or_error, plugin
from tests.engines.vllm.gate_probe import fake_torch_card, without_humming_setup
from tests.support.self_check import running_no_dense_kernel, skipping_the_self_check

_NO_DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "0"}
# By what each lacks: its nvcc's release, and its variables.
_MACHINES = {
    "nothing": ("13.0", {}),
    "nvcc": (None, {}),
    "recent-nvcc": ("12.8", {}),
    "ninja": ("13.0", {"PATH": ""}),
    "deep-gemm": ("13.0", _NO_DEEP_GEMM),
    "nvcc+deep-gemm": (None, _NO_DEEP_GEMM),
}


def survey(folders, settings=(False, True)):
    """The kernel that each layer ends on: {(format, layer, plugin enabled): name or error}."""
    configs, picks = _configs(folders), {}
    for enabled in settings:
        with plugin(enabled), skipping_the_self_check():
            picks |= {(*key, enabled): kernel for key, kernel in _kernels(configs)}
    return picks


def stock_choices(folders):
    """{(format, layer, machine): name or error}, on each machine that doctor tells apart."""
    from vllm.utils import deep_gemm, flashinfer

    configs, picks = _configs(folders), {}
    for machine, (nvcc, environment) in _MACHINES.items():
        with tempfile.TemporaryDirectory() as home:
            if nvcc:
                (compiler := Path(home, "bin", "nvcc")).parent.mkdir()
                compiler.write_text(f"#!/bin/sh\necho 'release {nvcc}'")
                compiler.chmod(0o755)
            # vLLM keeps its first look at the machine.
            for function in (*vars(deep_gemm).values(), *vars(flashinfer).values()):
                if isinstance(function, type(flashinfer.has_flashinfer)):
                    function.cache_clear()
            variables = dict(environment, CUDA_HOME=home, VLLM_HAS_FLASHINFER_CUBIN="0")
            with mock.patch.dict(os.environ, variables):
                picks |= {(*key, machine): kernel for key, kernel in _kernels(configs)}
    return picks


def _configs(folders):
    from vllm.distributed import parallel_state

    from sm12x_plugin.engines.vllm.baselines import config_of

    fake_torch_card()
    parallel_state._TP = SimpleNamespace(rank_in_group=0, world_size=1)
    return {name: or_error(config_of, folder) for name, folder in folders.items()}


def _kernels(configs):
    from vllm.config import set_current_vllm_config

    for name, config in configs.items():
        for layer, build in (("moe", _experts), ("dense", _dense)):
            if isinstance(config, str):
                yield (name, layer), config
                continue
            torch.set_default_dtype(config.model_config.dtype)
            with set_current_vllm_config(config), torch.device("meta"):
                kernel = or_error(build, config)
            yield (name, layer), kernel


def survey_without_the_plugin(folders):
    return survey(folders, settings=[False]), files_parsed()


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
    is_plain = "Unquantized" in type(layer.routed_experts.quant_method).__name__
    return "unquantized" if is_plain else experts_name(layer.routed_experts)


@contextlib.contextmanager
def _processing_on_meta(*repackers):
    """It ends at the first of these, as the plugin has then left the layer to vLLM."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(InterruptedError))
        for repacker in repackers:
            stack.enter_context(mock.patch(repacker, side_effect=InterruptedError))
        stack.enter_context(without_values())
        stack.enter_context(running_no_dense_kernel())
        yield


def experts_name(layer):
    """The plugin takes an NVFP4 layer only as its weights are processed."""
    method = layer.quant_method
    if hasattr(method, "nvfp4_backend"):
        with _processing_on_meta(f"{type(method).__module__}.convert_to_nvfp4_moe_kernel_format"):
            method.process_weights_after_loading(layer)
    shares = getattr(method, "shares_with_sm12x", False)
    return "Sm12x and " * shares + method.experts_cls.__name__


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
    if "Unquantized" in type(method).__name__:
        return "torch"
    kernels = (value for value in vars(method).values() if type(value).__name__.endswith("Kernel"))
    return dense_name(layer, next(kernels))


def dense_name(layer, kernel):
    """The plugin takes a microscaled layer only as its weights are processed."""
    name, is_ours = type(kernel).__name__, False
    if name.startswith(("FlashInferCutlassMxfp8", "MarlinMxfp8")):
        utils = "vllm.model_executor.layers.quantization.utils"
        with (
            mock.patch(f"{utils}.marlin_utils_fp8.prepare_mxfp8_layer_for_marlin"),
            running_no_dense_kernel(),
        ):
            layer.quant_method.process_weights_after_loading(layer)
        is_wo_a_in_fp8 = getattr(layer, "is_bmm", False) and layer.weight.itemsize == 1
        is_ours = is_wo_a_in_fp8 or "apply_weights" in vars(kernel)
    elif re.search("(Cutlass|Marlin|Humming|Emulation)(NvFp4|MxFp[46]|Mxfp6)", name):
        humming = (
            "vllm.model_executor.kernels.linear.{}.humming.prepare_humming_linear_layer_config"
        )
        with _processing_on_meta(
            "vllm.model_executor.layers.quantization.utils.marlin_utils_fp4.ops.gptq_marlin_repack",
            *map(humming.format, ("nvfp4", "mxfp4", "mxfp6")),
        ):
            layer.quant_method.process_weights_after_loading(layer)
        is_ours = "apply_weights" in vars(kernel)
    return "Sm12x and " * is_ours + name
