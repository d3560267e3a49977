"""The places at which DeepSeek-V4's and V4.1's hyper-connections reach our kernels."""

import functools
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines import source
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.vllm import compat

_PARAMETERS = (
    "x", "residual", "post_layer_mix", "comb_res_mix", "fn", "hc_scale", "hc_base", "rms_eps",
    "hc_pre_eps", "hc_sinkhorn_eps", "hc_post_mult_value", "sinkhorn_repeat",
)  # fmt: skip
# Only newer releases have this variant.
_REUSING = "tilelang_reuse_residual"


def _post_pre(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    from sm12x_plugin.engines.vllm import mhc

    is_known = len(args) == len(_PARAMETERS)
    return (is_known and mhc.try_post_pre(original, args, options)) or original(*args, **options)


def _target(module: str, name: str) -> str:
    return f"vllm.models.{module}:mhc_fused_post_pre_{name}"


def _is_needed(module: str, name: str) -> bool:
    return name != _REUSING or source.has(_target(module, name))


MHC = Feature(
    compat.ENGINE,
    "DeepSeek-V4's hyper-connections",
    tuple(
        Hook(
            _target(module, name),
            _PARAMETERS,
            _post_pre,
            "hyper-connections go to the faster kernels at each batch size",
            functools.partial(_is_needed, module, name),
            keywords=("norm_weight", "norm_eps"),
        )
        for module, name in (
            ("deepseek_v4.nvidia.model", "tilelang"),
            ("deepseek_v4.nvidia.model", _REUSING),
            ("deepseek_v41.nvidia.ops.mhc", "delayed_tilelang"),
        )
    ),
    needs=tuple(compat.SHARED),
)
