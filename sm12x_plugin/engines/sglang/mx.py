"""Keeps MXFP4 and MXFP8 experts in the checkpoint's layout, and sends them to our kernels.

They travel through SGLang's Triton runner, whose own kernel has neither format. Their scales
go as float8_e8m0fnu, which tells `moe.py` that the weights were not repacked.
"""

import logging
from typing import Any

import torch

from sm12x_plugin.common.errors import UnsupportedError
from sm12x_plugin.common.limits import MX_BLOCK
from sm12x_plugin.engines.sglang import compat, worker
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.engines.sglang.moe import activation_of
from sm12x_plugin.policy import ops


def takes(layer: Any, options: ops.Options) -> bool:
    """For a FusedMoE that has its config, and no weights yet."""
    if problem := _problem(layer.moe_runner_config, options):
        log_once(logging.INFO, f"SGLang's own kernel runs this MX MoE layer: {problem}")
    return problem is None


def _problem(config: Any, options: ops.Options) -> str | None:
    if problem := ops.problem("moe", torch.cuda.get_device_capability(), options):
        return problem
    if (runner := compat.get_moe_runner_backend().value) not in ("auto", "triton"):
        return f"the plugin serves only the Triton runner, not {runner}"
    if not compat.get_moe_a2a_backend().is_none():
        return "kernel does not support an all-to-all backend"
    if compat.is_symmetric_memory_enabled():
        return "kernel does not allocate its output in symmetric memory"
    if compat.get_lora().enable_lora:
        return "kernel does not support LoRA"
    if not config.is_gated:
        return "kernel does not support an activation without a gate"
    try:
        activation_of(vars(config) | {"gemm1_limit": config.gemm1_clamp_limit})
    except UnsupportedError as error:
        return str(error)
    sizes = config.hidden_size, config.intermediate_size_per_partition
    return ops.mx_size_problem(*sizes) or worker.determinism_problem()


def quant_info(
    w13: torch.Tensor, w2: torch.Tensor, w13_scale: torch.Tensor, w2_scale: torch.Tensor
) -> Any:
    if w13.dtype == torch.int8:
        w13, w2 = w13.view(torch.uint8), w2.view(torch.uint8)
    return compat.TritonMoeQuantInfo(
        w13_weight=w13,
        w2_weight=w2,
        use_fp8_w8a8=True,
        w13_scale=w13_scale.view(torch.float8_e8m0fnu),
        w2_scale=w2_scale.view(torch.float8_e8m0fnu),
        block_shape=list(MX_BLOCK),
    )
