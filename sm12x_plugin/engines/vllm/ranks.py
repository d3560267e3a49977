"""One decision for the ranks that exchange a MoE layer's tokens.

They send each other unquantized inputs for our kernels, and FP8 for most of vLLM's.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from sm12x_plugin.common.capability import has_fp8
from sm12x_plugin.common.device import device_of
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.policy.ops import Options


def disagreement(moe_config: Any, options: Options) -> str | None:
    """Why the ranks might not choose alike. Each must ask, before it looks at its own card."""
    if moe_config.dp_size == 1 or not compat.model_parallel_is_initialized():
        return None
    config = compat.get_current_vllm_config_or_none()
    if config is not None and config.parallel_config.enable_elastic_ep:
        return None  # A rank that joins later would wait for the others for ever.
    return _compare(torch.device("cuda", torch.device(moe_config.device).index), options)


@functools.cache
def _compare(card: torch.device, options: Options) -> str | None:
    """Once, as vLLM asks about a layer again on single ranks."""
    capability, group = own_capability(card.index), compat.get_ep_group()
    losses = device_of(card).tuning.faster_peers if has_fp8(capability) else {}
    own = {"capability": capability, "settings": options, "tuning": sorted(losses)}
    everyone: list[Any] = [None] * group.world_size
    dist.all_gather_object(everyone, own, group.cpu_group)
    differing = [what for what in own if any(other[what] != own[what] for other in everyone)]
    return f"the data-parallel ranks differ in {' and '.join(differing)}" if differing else None
