"""The seams at which SGLang's layers reach our kernels, which load only once they are wanted."""

import logging
from collections.abc import Callable
from importlib import metadata
from typing import Any

from packaging.version import Version

from sm12x_plugin.common.capability import Capability
from sm12x_plugin.engines.hooks import Hook, first_problem
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.policy import ops
from sm12x_plugin.policy.ops import Options


def _fused_experts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (options := Options.if_enabled()) is not None:
        from sm12x_plugin.engines.sglang import moe

        if (output := moe.try_fused_experts(original, args, kwargs, options)) is not None:
            return output
    return original(*args, **kwargs)


def _dispatch_linear(
    original: Callable[..., Any], weight_block_size: Any = None, *args: Any, **kwargs: Any
) -> Any:
    stock = original(weight_block_size, *args, **kwargs)
    if (options := Options.if_enabled()) is None:
        return stock
    from sm12x_plugin.engines.sglang import linear

    try:
        return linear.in_place_of(stock, weight_block_size, options)
    except (AttributeError, ImportError) as error:
        message = f"this SGLang version is not supported; its own linear kernels will run: {error}"
        log_once(logging.WARNING, message)
        return stock


def _wo_a_einsum(
    original: Callable[..., Any],
    o_fp8: Any,
    o_s: Any,
    weight: Any,
    weight_scale: Any,
    recipe: tuple[int, int, int],
    out: Any = None,
    **more: Any,
) -> Any:
    """On sm_12x, SGLang uses this recipe, of plain float32 scales, only without a DeepGEMM."""
    options = Options.if_enabled()
    if options and tuple(recipe) == (1, 128, 128) and not (more or isinstance(out, tuple)):
        from sm12x_plugin.engines.sglang import linear, worker

        if ops.problem("linear", worker.capability_of(o_fp8), options) is None:
            result = linear.wo_a(o_fp8, o_s, weight, weight_scale)
            return result if out is None else out.copy_(result)
    return original(o_fp8, o_s, weight, weight_scale, recipe, out, **more)


def _may_have_wo_a_helper() -> bool:
    """Before 0.5.23 the model calls DeepGEMM inline, so nothing has moved and nothing is hooked."""
    try:
        return Version(metadata.version("sglang")).release >= (0, 5, 23)
    except metadata.PackageNotFoundError:
        return True


# Inside SGLang's custom op, and looked up at each call. The runner's own entry point is not:
# a table holds that function from import on, so a hook on it would never fire.
MOE = Hook(
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:fused_experts_impl",
    ("hidden_states", "w1", "w2", "topk_weights", "topk_ids"),
    _fused_experts,
    "FP8 MoE layers on the Triton runner go to the plugin's kernels",
)
LINEAR = Hook(
    "sglang.srt.layers.quantization.fp8_utils:dispatch_w8a8_block_fp8_linear",
    ("weight_block_size",),
    _dispatch_linear,
    "block-FP8 linear layers go to the plugin's kernels",
)
WO_A = Hook(
    "sglang.srt.models.deepseek_v4:_fp8_wo_a_einsum",
    ("o_fp8", "o_s", "weight", "weight_scale", "recipe", "out"),
    _wo_a_einsum,
    "DeepSeek-V4's wo_a goes to the plugin's kernels where DeepGEMM cannot run it",
    _may_have_wo_a_helper,
)
HOOKS = (MOE, LINEAR, WO_A)


def serves_wo_a(capability: Capability, options: Options) -> bool:
    problem = ops.problem("linear", capability, options) or first_problem(WO_A)
    return problem is None and _may_have_wo_a_helper()
