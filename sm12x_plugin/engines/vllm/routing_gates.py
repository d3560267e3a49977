"""Keeps routing that vLLM's kernels would reject, or write out of bounds on, away from them."""

import inspect
from collections.abc import Callable
from typing import Any

from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.vllm import compat

# An expert with this logit scores zero, and with this bias it comes after every real one.
_NEVER = -1e4
_B12X = f"{compat.LAYERS}.fused_moe.experts.flashinfer_b12x_moe:FlashInferB12xExperts.apply"


def built_for(experts: int) -> int:
    """Return the least count of experts, from this one on, for which the router is built."""
    return 1 << (experts - 1).bit_length() if experts <= 128 else -(-experts // 64) * 64


def _pad_experts(
    original: Callable[..., Any], weights: Any, ids: Any, rows: Any, logits: Any, *a: Any, **k: Any
) -> Any:
    if not (missing := built_for(logits.shape[-1]) - logits.shape[-1]):
        return original(weights, ids, rows, logits, *a, **k)
    from torch.nn.functional import pad

    call = inspect.signature(original).bind(weights, ids, rows, logits, *a, **k).arguments
    for name in ("gating_output", "e_score_correction_bias", "bias_vl"):
        if call.get(name) is not None:
            call[name] = pad(call[name], (0, missing), value=_NEVER)
    return original(**call)


def _mask_padding(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A route to nowhere goes to a real expert instead, with a weight of zero."""
    import torch

    call = inspect.signature(original).bind(*args, **kwargs).arguments
    ids = call["topk_ids"]
    is_padding, slots = ids < 0, torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device)
    call["topk_ids"] = torch.where(is_padding, slots, ids)
    call["topk_weights"] = call["topk_weights"].masked_fill(is_padding, 0)
    return original(**call)


_COUNTS = Hook(
    "vllm._custom_ops:topk_hash_softplus_sqrt",
    ("topk_weights", "topk_indices", "token_expert_indices", "gating_output"),
    _pad_experts,
    "DeepSeek-V4's router rejects the expert counts of pruned checkpoints",
    keywords=("e_score_correction_bias",),
)
_PADDING = Hook(
    _B12X,
    ("self",),
    _mask_padding,
    "FlashInfer's b12x experts write out of bounds on the ids of padding rows",
    keywords=("topk_weights", "topk_ids"),
)
FEATURES = (
    Feature(compat.ENGINE, "the gate on the router's expert counts", (_COUNTS,)),
    Feature(compat.ENGINE, "the gate on b12x's padding rows", (_PADDING,)),
)
