"""The seams at which SGLang's layers reach our kernels, which load only once they are wanted."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.policy.ops import Options


def _fused_experts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (options := Options.if_enabled()) is not None:
        from sm12x_plugin.engines.sglang import moe

        if (output := moe.try_fused_experts(original, args, kwargs, options)) is not None:
            return output
    return original(*args, **kwargs)


# Inside SGLang's custom op, and looked up at each call. The runner's own entry point is not:
# a table holds that function from import on, so a hook on it would never fire.
MOE = Hook(
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:fused_experts_impl",
    ("hidden_states", "w1", "w2", "topk_weights", "topk_ids"),
    _fused_experts,
    "FP8 MoE layers on the Triton runner go to the plugin's kernels",
)
HOOKS = (MOE,)
