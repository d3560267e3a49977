"""Triton FP8 kernels for sm_120 and sm_121, and the plugin that puts them in vLLM and SGLang.

The names in `__all__` are the public API. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sm12x_plugin.ops.linear.api import fp8_linear, mx_linear
    from sm12x_plugin.ops.moe.api import fused_moe

__version__ = "0.5.0"
__all__ = ["__version__", "fp8_linear", "fused_moe", "mx_linear"]


def __getattr__(name: str) -> Any:
    # Engines import this package in every process, enabled or not, and Triton reads
    # TRITON_INTERPRET as it is imported. So the kernels load on first use.
    if name == "fused_moe":
        from sm12x_plugin.ops.moe.api import fused_moe

        return fused_moe
    if name in ("fp8_linear", "mx_linear"):
        from sm12x_plugin.ops.linear import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
