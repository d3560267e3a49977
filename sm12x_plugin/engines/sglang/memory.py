"""Leaves room for a KV cache, where SGLang's default memory fraction would not.

The fraction covers the weights and the cache. SGLang picks it without a look at the weights, and
finds that nothing is left only once they have loaded. These hooks measure the model as it is built.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core import toolkit
from sm12x_plugin.core.capability import is_sm12x, is_spark
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.server_args import ENVIRONMENT, ServerArgsView, at_step
from sm12x_plugin.policy.memory import GIB, SMALLEST_RESERVE, UNIFIED_SHARE

_SMALLEST_CACHE = GIB


def halfway(before: float, free: int) -> float:
    """Return the fraction that gives half of what the weights leave to the cache.

    The arguments are the bytes that were free before the weights loaded, and afterwards.
    """
    return round(1 - max(free / 2, SMALLEST_RESERVE) / before, 3)


def _spare_the_host(view: ServerArgsView) -> None:
    """Lower the memory fraction and the compiler jobs on a Spark, which hangs when memory ends."""
    if not is_spark(view.capability):
        return
    toolkit.limit_jobs(log_once)
    if view.raw.mem_fraction_static is None and view.resolved.mem_fraction_static > UNIFIED_SHARE:
        view.declare(mem_fraction_static=UNIFIED_SHARE)
        why = "as the system shares this GPU's memory"
        log_once(logging.INFO, f"--mem-fraction-static is {UNIFIED_SHARE}, {why}")


def _largest_fraction() -> float | None:
    """Return how far the fraction may rise, or None where it is not the plugin's to choose."""
    import torch

    if compat.get_server_args().mem_fraction_static is not None or not torch.cuda.is_available():
        return None
    capability = torch.cuda.get_device_capability()
    return UNIFIED_SHARE if is_spark(capability) else 1 if is_sm12x(capability) else None


def _refuse_before_loading(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Build a model, whose parameters then hold their memory and are yet to be read."""
    import torch

    if (most := _largest_fraction()) is None:
        return original(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        if most < 1:  # An error is better than a hung Spark.
            torch.cuda.set_per_process_memory_fraction(most)
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        model = original(*args, **kwargs)
    check()
    return model


def _free_bytes() -> int:
    """Ask SGLang, which on a Spark counts the system's page cache as free."""
    import torch

    return int(compat.get_available_gpu_memory("cuda", torch.cuda.current_device()) * GIB)


def check() -> None:
    """Raise ValueError if the weights surely leave no room, unless the user chose the fraction."""
    given = compat.get_server_args()
    # Weights that are quantized or offloaded once they have loaded will take less.
    if given.quantization or given.offload_group_size > 0 or not _largest_fraction():
        return
    if (free := _free_bytes()) < SMALLEST_RESERVE:
        raise ValueError(
            f"sm12x: the weights leave {free / GIB:.1f} GiB of a GPU free, which is too little "
            "for activations and a KV cache. Use more GPUs or a smaller checkpoint. To try all the "
            "same, set --mem-fraction-static."
        )


def _leave_room(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Size the KV cache, once the model and its draft have loaded. A default that will do stays."""
    if self.is_draft_worker or (most := _largest_fraction()) is None:
        return original(self, *args, **kwargs)
    own, before = _free_bytes(), self.pre_model_load_memory * GIB
    free = min(compat.ENGINE.server.agreed().group.gather("a look at free memory", own) or [own])
    default, fraction = self.mem_fraction_static, min(most, halfway(before, free))
    if fraction <= default:
        return original(self, *args, **kwargs)
    if free - (1 - default) * before >= _SMALLEST_CACHE:
        # Some models need several GiB for one request. Pipeline stages would not all say so.
        refusals = (ValueError, RuntimeError) if compat.get_parallel().pp_size == 1 else ()
        with contextlib.suppress(*refusals):
            return original(self, *args, **kwargs)
    compat.get_context().override("sm12x", mem_fraction_static=fraction)
    self.mem_fraction_static = fraction
    log_once(
        logging.WARNING,
        f"--mem-fraction-static is {fraction} in place of {default}, which leaves no room for a "
        f"KV cache in the {free / GIB:.1f} GiB that are free. If a long prompt then runs out of "
        "memory, lower --chunked-prefill-size.",
    )
    return original(self, *args, **kwargs)


SPARK = Feature(
    compat.ENGINE,
    "safe defaults for a Spark's memory",
    (at_step(ENVIRONMENT, "the default memory fraction may starve a Spark", _spare_the_host),),
    needs=tuple(compat.LAUNCHER),
)
ROOM = Feature(
    compat.ENGINE,
    "room for the KV cache",
    (
        Hook(
            "sglang.srt.model_loader.loader:_initialize_model",
            (),
            _refuse_before_loading,
            "a model that leaves no room is found out only once it has loaded",
        ),
        Hook(
            "sglang.srt.model_executor.model_runner:ModelRunner.alloc_memory_pool",
            ("self",),
            _leave_room,
            "the default memory fraction may not hold the weights",
        ),
    ),
    needs=tuple(compat.MEMORY),
)
