"""Has vLLM look for FlashInfer's compiler again, once CUDA_HOME names pip's toolkit.

It first looks as it is imported, before any plugin loads, and keeps the answer.
"""

import logging
import os
import shlex
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines import source, toolkit
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.log import log_once


def _look_again(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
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


FEATURE = Feature(
    compat.ENGINE,
    "pip's CUDA toolkit for FlashInfer",
    (
        Hook(
            compat.CREATE_CONFIG,
            ("self",),
            _look_again,
            "vLLM turns FlashInfer off before the plugin can name a toolkit",
        ),
    ),
    needs=tuple(compat.COMPILER),
)
