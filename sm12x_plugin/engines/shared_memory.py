"""Fits an engine's Triton kernels into the shared memory of sm_12x, which is under half Hopper's.

Triton keeps a copy of a loop's operands there for each stage of its pipeline. The count of stages
changes a kernel's speed and never its result, so a kernel that is too large gets fewer.
"""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.engines.hooks import Feature, Hook

MOST_BYTES = 101_376


def feature(engine: Engine) -> Feature:
    """Return the gate, which acts as a kernel is compiled and so adds nothing to a launch."""

    def fit(
        original: Callable[..., Any], src: Any, target: Any = None, options: Any = None, **more: Any
    ) -> Any:
        kernel = original(src, target, options, **more)
        if kernel.metadata.shared <= MOST_BYTES or not _is_an_engines_on_sm12x(src, kernel):
            return kernel
        for stages in range(kernel.metadata.num_stages - 1, 0, -1):
            smaller = original(src, target, {**(options or {}), "num_stages": stages}, **more)
            if smaller.metadata.shared <= MOST_BYTES:
                needs = f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory"
                engine.log(logging.INFO, f"gate: {needs}, and fits with num_stages={stages}")
                return smaller
        return kernel  # Triton says what it lacks, if it is ever launched.

    reason = "a Triton kernel that needs more shared memory than sm_12x has fails at its launch"
    hook = Hook("triton.compiler:compile", ("src", "target", "options"), fit, reason)
    return Feature(engine, "the gate on Triton's shared memory", (hook,))


def _is_an_engines_on_sm12x(source: Any, kernel: Any) -> bool:
    """Return whether a kernel is an engine's, on sm_12x. Our own plans name stages that fit."""
    target, module = kernel.metadata.target, getattr(getattr(source, "fn", None), "__module__", "")
    is_ours = module.startswith("sm12x_plugin.")
    return target.backend == "cuda" and is_sm12x(divmod(target.arch, 10)) and not is_ours
