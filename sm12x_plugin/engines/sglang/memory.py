"""Leaves room for a KV cache, where SGLang's default memory fraction would not.

The fraction covers the weights and the cache. SGLang picks it without a look at the weights, and
finds that nothing is left only once they have loaded.
"""

import logging

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.weights import draft_bytes, weights_of
from sm12x_plugin.core.capability import is_sm12x, is_spark
from sm12x_plugin.engines import toolkit
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.server_args import ENVIRONMENT, ServerArgsView, at_step
from sm12x_plugin.policy.memory import GIB, SMALLEST_RESERVE, UNIFIED_SHARE, context_bytes

_SMALLEST_CACHE = GIB
# How far the weights may be from their estimate.
_ERROR = 0.02


def fraction_for(weights: int, total: int, ranks: int, default: float, most: float = 1) -> float:
    """The default if it will do. Raises ValueError if the weights surely leave no room."""
    usable = total - context_bytes(ranks)
    if default * usable >= weights * (1 + _ERROR) + _SMALLEST_CACHE:
        return default
    fraction = min(most, max(default, halfway(weights, usable)))
    if fraction * usable <= weights * (1 - _ERROR):
        raise ValueError(
            f"sm12x: the weights take about {weights / GIB:.1f} GiB a GPU, and at most "
            f"{fraction * usable / GIB:.1f} GiB of its {total / GIB:.1f} GiB can go to them and "
            "the KV cache. Use more GPUs or a smaller checkpoint. To try all the same, set "
            "--mem-fraction-static."
        )
    return fraction


def halfway(weights: int, usable: int) -> float:
    """What the weights leave goes half to the cache, and half to the reserve."""
    return round(1 - max((usable - weights) / 2, SMALLEST_RESERVE) / usable, 3)


def _weights(view: ServerArgsView) -> int | None:
    """None where the weights on the card are not the checkpoint's."""
    flags, model = view.resolved, view.model
    offloads = flags.cpu_offload_gb or flags.offload_group_size > 0
    if offloads or flags.load_format == "gguf" or (model.producer == "none" and flags.quantization):
        return None
    ranks = max(1, flags.tp_size // flags.moe_dp_size), view.attention_ranks
    try:
        weights = weights_of(model, *ranks)
        drafts = draft_bytes(model, *ranks) if flags.speculative_algorithm else 0
    except CheckpointError:
        return None  # SGLang has its own words for a model that its ranks cannot share.
    return sum(weights.values()) // flags.pp_size + drafts if weights else None


def _spare_the_host(view: ServerArgsView) -> None:
    """A Spark hangs, rather than the server, once the memory that they share runs out."""
    if not is_spark(view.capability):
        return
    toolkit.limit_jobs(log_once)
    if view.raw.mem_fraction_static is None and view.resolved.mem_fraction_static > UNIFIED_SHARE:
        view.declare(mem_fraction_static=UNIFIED_SHARE)
        why = "as the system shares this GPU's memory"
        log_once(logging.INFO, f"--mem-fraction-static is {UNIFIED_SHARE}, {why}")


def _leave_room(view: ServerArgsView) -> None:
    flags = view.resolved
    if view.raw.mem_fraction_static is not None or not is_sm12x(view.capability):
        return
    weights, mebibytes = _weights(view), compat.get_device_memory_capacity(flags.device)
    if weights is None or mebibytes is None:
        return
    default, total = flags.mem_fraction_static, int(mebibytes) * 2**20
    most = UNIFIED_SHARE if is_spark(view.capability) else 1
    fraction = fraction_for(weights, total, flags.tp_size * flags.pp_size, default, most)
    if fraction > default:
        view.declare(mem_fraction_static=fraction)
        log_once(
            logging.WARNING,
            f"--mem-fraction-static is {fraction} in place of {default}, which leaves no room for "
            f"a KV cache beside about {weights / GIB:.1f} GiB of weights a GPU. If a long "
            "prompt then runs out of memory, lower --chunked-prefill-size.",
        )


FEATURE = Feature(
    compat.ENGINE,
    "room for the KV cache",
    (
        at_step(
            ENVIRONMENT,
            "the default memory fraction may not hold the weights, or may starve a Spark",
            _spare_the_host,
            _leave_room,
        ),
    ),
    needs=(*compat.LAUNCHER, *compat.MEMORY),
)
