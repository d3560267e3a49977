"""Runs `mhc_fused_post_pre` on our kernels. Both engines' functions take the same arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sm12x_plugin.autotune.bind import try_run
from sm12x_plugin.autotune.jobs import Loaded
from sm12x_plugin.autotune.server import Server
from sm12x_plugin.ops.mhc.op import Constants, MhcWeights, Streams
from sm12x_plugin.policy.decide import Baseline

_POSITIONAL = 12
_NEEDED = "norm_eps", "norm_weight"
# vLLM ignores the first two itself.
_KNOWN = {"n_splits", "tile_n", "pre_mix", "capture_aux", *_NEEDED}


def post_pre(
    server: Server,
    baseline: Baseline,
    why_not: str | None,
    original: Callable[..., Any],
    args: Sequence[Any],
    options: dict[str, Any],
    may_reuse: bool = False,
) -> Any:
    """Return what `original` would, from the faster kernel.

    `why_not` rules ours out. `may_reuse` says that the caller has given up the old streams.
    """
    if len(args) != _POSITIONAL or torch.compiler.is_compiling():
        return original(*args, **options)
    if reason := why_not or _why_unsupported(options):
        server.leave("these hyper-connections", reason)
        return original(*args, **options)
    constants = Constants._make((*args[7:], options["norm_eps"]))
    weights = MhcWeights._make((*args[4:7], options["norm_weight"], constants))
    batch = Streams._make((*args[:4], options.get("pre_mix")))
    kernel = functools.partial(_call, original)
    out = try_run(server, batch.spec, weights, batch, baseline, kernel, may_reuse)
    if out is None:
        return original(*args, **options)
    if out.pre is None:
        return out.residual, out.post, out.comb, out.x
    # A draft model reads the mean of the streams.
    mean = out.residual.mean(dim=1) if options.get("capture_aux") else out.x[:0]
    return out.residual, out.post, out.comb, out.x, out.pre, mean


def as_loaded(function: Callable[..., Any], copies: Sequence[MhcWeights]) -> list[Loaded]:
    """Return an engine's function on each copy of the weights, for bench and tune."""
    return [(function.__name__, functools.partial(_call, function, weights)) for weights in copies]


def _call(function: Callable[..., Any], weights: MhcWeights, batch: Streams) -> Streams:
    *constants, norm_eps = weights.constants
    options: dict[str, Any] = dict(norm_weight=weights.norm, norm_eps=norm_eps)
    options |= {} if batch.pre is None else dict(pre_mix=batch.pre)
    residual, post, comb, x, *rest = function(*batch[:4], *weights[:3], *constants, **options)
    return Streams(x, residual, post, comb, *rest[:1])


def _why_unsupported(options: dict[str, Any]) -> str | None:
    if unknown := options.keys() - _KNOWN:
        return f"kernel does not support the parameter {min(unknown)}"
    for name in (*_NEEDED, "pre_mix") if "pre_mix" in options else _NEEDED:
        if options.get(name) is None:
            return f"kernel needs {name}"
    return None
