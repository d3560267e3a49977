"""Changes to vLLM's config that let a model start, or keep its caches right."""

import dataclasses
import functools
import logging
import os
import shlex
from collections.abc import Callable
from typing import Any

from sm12x_plugin import __version__
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Model, describe
from sm12x_plugin.core import toolkit, tuning
from sm12x_plugin.core.capability import is_spark
from sm12x_plugin.core.packages import package_folder, version_of
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.vllm import card, compat
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import current_options
from sm12x_plugin.policy.gates import E5M2_REMEDY, e5m2_refusal
from sm12x_plugin.policy.memory import UNIFIED_SHARE


def _look_again(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Have vLLM look for FlashInfer's compiler again, as its first look was before any plugin."""
    toolkit.report(log_once)
    module, envs = compat.flashinfer_utils, compat.envs
    if toolkit.is_pips() and package_folder("flashinfer") and not module.has_flashinfer():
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
    """Default to the longest context that fits, or vLLM would stop once the weights have loaded."""
    config = original(self, *args, **kwargs)
    is_default = config.model_config.original_max_model_len is None
    if is_default and compat.current_platform.is_device_capability_family(120):
        config.model_config.original_max_model_len = _AUTO
        log_once(logging.INFO, "--max-model-len is auto: as long as the KV cache can hold")
    return config


def _refuse_e5m2(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    config = original(self, *args, **kwargs)
    if (model := model_of(config)) and (refusal := e5m2_refusal(model)):
        raise ValueError(f"sm12x: {refusal} {E5M2_REMEDY}")
    return config


def model_of(config: Any) -> Model | None:
    """Return the model that one of vLLM's configs is for, unless its config is too unusual."""
    hf_config = getattr(getattr(config, "model_config", None), "hf_config", None)
    try:
        return None if hf_config is None else describe(hf_config.to_dict())
    except CheckpointError:
        return None


def _spare_the_host(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Lower the memory fraction and the compiler jobs on a Spark, which hangs when memory ends."""
    if is_spark(card.own_capability()):
        toolkit.limit_jobs(log_once)
        # Older releases default to a number, which the user's own may equal but is not.
        is_default = self.gpu_memory_utilization is compat.CacheConfig.gpu_memory_utilization
        if is_default and self.kv_cache_memory_bytes is None:
            self.gpu_memory_utilization = UNIFIED_SHARE
            why = "as the system shares this GPU's memory"
            log_once(logging.INFO, f"--gpu-memory-utilization is {UNIFIED_SHARE}, {why}")
    return original(self, *args, **kwargs)


def _limit_jobs(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Limit a Spark's compiler jobs in a Ray worker too, which lacks the launcher's variables."""
    result = original(self, *args, **kwargs)
    if is_spark(card.own_capability()):
        toolkit.limit_jobs(log_once)
    return result


def _mark_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Add our settings to the key of `--load-format ipc_cache`. On a mismatch, vLLM reloads."""
    key, options = original(*args, **kwargs), current_options()
    # The key is made before any layer is decided, so it has all that could decide one.
    decides = f"{options}, Triton {version_of('triton')}, tuning {tuning.fingerprint()}"
    marked = f"{key.vllm_version} with sm12x {__version__} {decides}"
    return dataclasses.replace(key, vllm_version=marked)


def _is_the_key(target: str) -> bool:
    """Return whether the key's class is here. If it is nowhere, the feature is off and says so."""
    return compat.ENGINE.target_of("WeightCacheKey") in (target, None)


def _on_config(name: str, around: Callable[..., Any], reason: str, needs: Any) -> Feature:
    hook = Hook(compat.CREATE_CONFIG, ("self",), around, reason)
    return Feature(compat.ENGINE, name, (hook,), tuple(needs))


_NO_TOOLKIT = "vLLM turns FlashInfer off before the plugin can name a toolkit"
_TOO_LONG = "the default context may not fit, which shows only after the weights load"
TOOLKIT = _on_config("pip's CUDA toolkit for FlashInfer", _look_again, _NO_TOOLKIT, compat.COMPILER)
CONTEXT = _on_config("a context that fits the KV cache", _fit_context, _TOO_LONG, compat.MEMORY)
E5M2 = _on_config("the gate on E5M2", _refuse_e5m2, "E5M2 weights are loaded as E4M3", ())
SPARK = Feature(
    compat.ENGINE,
    "safe defaults for a Spark's memory",
    (
        Hook(
            compat.CREATE_CONFIG, ("self",), _spare_the_host, "vLLM takes all of a Spark's memory"
        ),
        Hook(
            "vllm.v1.worker.gpu_worker:Worker.init_device",
            ("self",),
            _limit_jobs,
            "FlashInfer starts a compiler for each of a Spark's cores",
        ),
    ),
    tuple(compat.MEMORY),
)
WEIGHT_CACHE = Feature(
    compat.ENGINE,
    "the weight cache's key",
    tuple(
        Hook(
            f"{target}.from_model_config",
            ("cls",),
            _mark_key,
            "cached weights are used only if they were laid out under the same settings",
            functools.partial(_is_the_key, target),
        )
        for target in compat.ENGINE.names["WeightCacheKey"].targets
    ),
    needs=("WeightCacheKey",),
)
