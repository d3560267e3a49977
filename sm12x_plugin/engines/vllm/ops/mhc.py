"""Runs vLLM's step from one of DeepSeek-V4's sublayers to the next on our kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from sm12x_plugin.autotune.jobs import Loaded
from sm12x_plugin.engines import mhc
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.server import SERVER
from sm12x_plugin.ops.mhc.op import MhcWeights
from sm12x_plugin.ops.mhc.spec import MhcSpec

_TILELANG = compat.ENGINE.baseline("mhc", "unquantized", "tilelang")


def post_pre(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return mhc.post_pre(SERVER, _TILELANG, SERVER.why_unsupported(), original, args, options)


def post_pre_reusing(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Stand in for vLLM's variant that may write the new streams over the old."""
    why_not = SERVER.why_unsupported()
    return mhc.post_pre(SERVER, _TILELANG, why_not, original, args, options, may_reuse=True)


def standalone(spec: MhcSpec, copies: Sequence[MhcWeights]) -> list[Loaded]:
    name = f"mhc_fused_post_pre{'_delayed' * spec.delayed}_tilelang"
    return mhc.as_loaded(compat.ENGINE.load(name), copies)
