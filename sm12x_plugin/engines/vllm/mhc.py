"""vLLM's step from one of DeepSeek-V4's sublayers to the next, on our kernels."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.vllm import compat, layers
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.mhc.args import Constants, MhcWeights, Streams

plans = CheckedPlans(layers.chooser, Names("the plugin's kernels", "vLLM's own kernel"), "mhc")
_TILELANG = compat.ENGINE.sharing("tilelang")
_NEEDED = {"norm_weight", "norm_eps"}
# vLLM ignores the first two itself.
_KNOWN = {"n_splits", "tile_n", "pre_mix", "capture_aux", *_NEEDED}


def try_post_pre(
    original: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]
) -> tuple[Any, ...] | None:
    """The result in vLLM's order, or None if vLLM is to compute it."""
    if reason := _why_not(options):
        log_once(logging.INFO, f"vLLM's own kernel runs these hyper-connections: {reason}")
        return None
    constants = Constants._make((*args[7:], options["norm_eps"]))
    weights = MhcWeights._make((*args[4:7], options["norm_weight"], constants))
    is_delayed = "pre_mix" in options

    def rival(weights: MhcWeights, batch: Streams) -> Streams:
        own = {"norm_weight": weights.norm} | ({"pre_mix": batch.pre} if is_delayed else {})
        residual, post, comb, x, *rest = original(
            *batch[:4], *weights[:3], *args[7:], **options | own
        )
        return Streams(x, residual, post, comb, *rest[:1])

    batch = Streams._make((*args[:4], options.get("pre_mix")))
    if (out := plans.try_mhc(weights, batch, _TILELANG, rival)) is None:
        return None
    rest = (out.pre, out.x.new_empty(0, out.x.shape[1])) if is_delayed else ()
    return out.residual, out.post, out.comb, out.x, *rest


def _why_not(options: dict[str, Any]) -> str | None:
    if compat.envs.VLLM_BATCH_INVARIANT:
        return "kernel does not support batch invariance"
    if unknown := options.keys() - _KNOWN:
        return f"kernel does not support the parameter {min(unknown)}"
    if options.get("capture_aux"):
        return "a draft model needs the mean of the streams"
    needed = sorted(_NEEDED | options.keys() & {"pre_mix"})
    return next((f"kernel needs {name}" for name in needed if options.get(name) is None), None)
