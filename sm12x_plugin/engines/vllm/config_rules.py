"""Changes to vLLM's config that let a model start, or keep its caches right."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.engines import source, toolkit
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import current_options, machine


def _look_again(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM looks for FlashInfer's compiler before any plugin loads, and keeps the answer."""
    toolkit.report(log_once)
    module, envs = compat.flashinfer_utils, compat.envs
    if toolkit.is_pips() and source.package_folder("flashinfer") and not module.has_flashinfer():
        # vLLM defines FlashInfer's ops only on that first look, so the workers need their own.
        if envs.VLLM_ENABLE_V1_MULTIPROCESSING and envs.VLLM_WORKER_MULTIPROC_METHOD == "spawn":
            for function in vars(module).values():
                if isinstance(function, type(module.has_flashinfer)):  # One that is cached.
                    function.cache_clear()
            log_once(logging.INFO, "FlashInfer's kernels are enabled after all")
        else:
            setting = f"CUDA_HOME={shlex.quote(os.environ['CUDA_HOME'])}"
            log_once(logging.WARNING, f"for FlashInfer's kernels, start Python with {setting}")
    return original(self, *args, **kwargs)


# What --max-model-len auto leaves in the config.
_AUTO = -1


def _fit_context(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Otherwise vLLM stops once the weights have loaded. A context that fits stays whole."""
    config = original(self, *args, **kwargs)
    is_default = config.model_config.original_max_model_len is None
    if is_default and compat.current_platform.is_device_capability_family(120):
        config.model_config.original_max_model_len = _AUTO
        log_once(logging.INFO, "--max-model-len is auto: as long as the KV cache can hold")
    return config


def _mark_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For `--load-format ipc_cache`. vLLM loads from disk if the daemon's key differs."""
    key, options = original(*args, **kwargs), current_options()
    marked = f"{key.vllm_version} with sm12x {__version__} {options}, {machine()}"
    return dataclasses.replace(key, vllm_version=marked)


def _on_config(name: str, around: Callable[..., Any], reason: str, needs: Any) -> Feature:
    hook = Hook(compat.CREATE_CONFIG, ("self",), around, reason)
    return Feature(compat.ENGINE, name, (hook,), tuple(needs))


_NO_TOOLKIT = "vLLM turns FlashInfer off before the plugin can name a toolkit"
_TOO_LONG = "the default context may not fit, which shows only after the weights load"
TOOLKIT = _on_config("pip's CUDA toolkit for FlashInfer", _look_again, _NO_TOOLKIT, compat.COMPILER)
CONTEXT = _on_config("a context that fits the KV cache", _fit_context, _TOO_LONG, compat.MEMORY)
WEIGHT_CACHE = Feature(
    compat.ENGINE,
    "the weight cache's key",
    tuple(
        Hook(
            f"{target}.from_model_config",
            ("cls",),
            _mark_key,
            "cached weights are used only if they were laid out under the same settings",
            releases=releases,
        )
        for target, releases in zip(
            compat.ENGINE.names["WeightCacheKey"].targets, (">=0.36", "<0.36"), strict=True
        )
    ),
    needs=("WeightCacheKey",),
)
