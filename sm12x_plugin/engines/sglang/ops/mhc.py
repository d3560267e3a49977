"""Runs SGLang's step from one of DeepSeek-V4's sublayers to the next on our kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from sm12x_plugin.autotune.jobs import Loaded
from sm12x_plugin.engines import mhc
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.server import SERVER
from sm12x_plugin.ops.mhc.op import MhcWeights
from sm12x_plugin.ops.mhc.spec import MhcSpec

_TILELANG = compat.ENGINE.baseline("mhc", "unquantized", "tilelang")


def post_pre(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    why_not = SERVER.why_unsupported()
    if compat.is_symmetric_memory_enabled():
        why_not = "kernel does not allocate its output in symmetric memory"
    return mhc.post_pre(SERVER, _TILELANG, why_not, original, args, options)


def standalone(spec: MhcSpec, copies: Sequence[MhcWeights]) -> list[Loaded]:
    if spec.delayed:
        raise ValueError("SGLang has no such function for DeepSeek-V4.1")
    return mhc.as_loaded(compat.mhc_fused_post_pre, copies)
