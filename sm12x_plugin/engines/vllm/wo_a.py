"""DeepSeek-V4's and V4.1's grouped output projection, which vLLM hands straight to DeepGEMM."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.core.formats import MXFP8, fp8_blocks
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.vllm import compat, layers, mxfp8_linear
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.runtime.dtypes import FP8, PACKED_SCALES
from sm12x_plugin.runtime.launch import ceil_div

Scaled = tuple[torch.Tensor, torch.Tensor]

plans = CheckedPlans(layers.chooser, Names("the plugin's kernels", "vLLM's own kernel"), "linear")
_DEEP_GEMM = compat.ENGINE.sharing("deep_gemm")
_BLOCK = fp8_blocks((128, 128), ue8m0=True)
_WORD_COLUMNS = 128


def keep_in_fp8(widen: Callable[[Any, Any], None], kernel: Any, layer: Any) -> None:
    """vLLM quantizes the input of a wo_a that it finds in FP8, but for Ampere's attention."""
    groups = kernel.config.bmm_batch_size
    is_wo_a = groups and layer.prefix.endswith("wo_a") and own_capability() >= (8, 9)
    if is_wo_a and mxfp8_linear.is_offered(kernel, layer, groups=groups):
        weight, k = layer.weight, layer.weight.shape[1]
        x = weight.new_zeros(1, groups, k, dtype=FP8)
        x_scale = weight.new_zeros(1, groups, ceil_div(k, _WORD_COLUMNS), dtype=PACKED_SCALES)
        if plans.takes_whole(_mx_call((x, x_scale), (weight, layer.weight_scale)), torch.bfloat16):
            return
    widen(kernel, layer)


def _mx_call(a: Scaled, b: Scaled) -> LinearArgs:
    (x, x_scale), (weight, scale) = a, (each.unflatten(0, (a[0].shape[1], -1)) for each in b)
    return LinearArgs(x, weight, scale, MXFP8, x_scale)


def try_einsum(
    deep_gemm: Callable[[Scaled, Scaled, torch.Tensor], Any],
    a: Scaled,
    b: Scaled,
    out: torch.Tensor,
) -> bool:
    """Whether `out` has the result. `a` is [T, G, K]."""
    (x, x_scale), (weight, scale) = a, b
    if weight.dim() == 2:  # As `keep_in_fp8` leaves it, which DeepGEMM cannot read.
        return plans.try_linear(_mx_call(a, b), out.dtype, None, out=out) is not None
    is_packed = scale.dtype == PACKED_SCALES
    if scale.shape[-1] != ceil_div(weight.shape[-1], 512 if is_packed else 128):
        return False  # MXFP8 on a card where DeepGEMM has it.
    if layers.why_not_linear("fp8_block_w8a8", out.dtype):
        return False  # The other block-FP8 layers have logged it.

    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        result = weights.on(batch).new_output(out.dtype)
        deep_gemm((batch.x, _for_tma(batch.x_scale)), (weights.weight, scale), result)
        return result

    # DeepGEMM repeats a block's packed scale for each of its rows.
    call = LinearArgs(x, weight, scale[:, ::128] if is_packed else scale, _BLOCK, x_scale)
    return plans.try_linear(call, out.dtype, _DEEP_GEMM, rival, out) is not None


@functools.lru_cache(maxsize=1)
def _for_tma(scale: torch.Tensor) -> torch.Tensor:
    """Tokens side by side, in rows of a multiple of 16 bytes. A race is not to time this copy."""
    tokens, groups, columns = scale.shape
    aligned = scale.new_zeros(groups, columns, 4 * ceil_div(tokens, 4))
    return aligned[..., :tokens].permute(2, 0, 1).copy_(scale)
