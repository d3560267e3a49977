"""SGLang's block-FP8 linear layers, and DeepSeek-V4's wo_a, on our kernels."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sm12x_plugin.core.formats import FP8_BLOCK, FP8_BLOCKS, MXFP8_BLOCKS, fp8_blocks
from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.sglang import card, compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.linear.reference import reference_linear
from sm12x_plugin.policy.gates import cutlass_takes
from sm12x_plugin.runtime.dtypes import SCALE_DTYPES
from sm12x_plugin.runtime.op import traced_only

Linear = Callable[..., torch.Tensor]

plans = CheckedPlans(card.chooser, Names("the plugin's kernels", "SGLang's own kernel"), "linear")
wo_a_plans = CheckedPlans(card.chooser, Names("the plugin's kernels", "plain torch"), "linear")
_CUTLASS, _TRITON = map(compat.ENGINE.sharing, ("cutlass", "triton"))


def in_place_of(stock: Linear, block: Sequence[int] | None) -> Linear:
    """What the dispatch returns: ours, or else `stock` itself, which callers know by identity."""
    if rounds_activation_scales(stock) and tuple(block or ()) == MXFP8_BLOCKS.block:
        return stock  # Until its scales have loaded: see `mxfp8_linear`.
    reason = why_unsupported(block)
    if not reason and rounds_activation_scales(stock):
        reason = "kernel does not round activation scales to powers of two"
    if reason:
        log_once(logging.INFO, f"SGLang's own kernel runs block-FP8 linear layers: {reason}")
        return stock
    displaces_cutlass = stock is compat.cutlass_w8a8_block_fp8_linear_with_fallback

    def sm12x_block_fp8_linear(
        input: torch.Tensor,
        weight: torch.Tensor,
        block_size: list[int],
        weight_scale: torch.Tensor,
        input_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        **more: Any,
    ) -> torch.Tensor:
        format = FP8_BLOCKS.get((block_size[0], block_size[1]))
        if more or weight_scale.dtype not in SCALE_DTYPES or format is None:
            if not torch.compiler.is_compiling():
                what = ", ".join(more) or f"{weight_scale.dtype} scales in blocks of {block_size}"
                log_once(logging.WARNING, f"SGLang's own kernel runs a linear layer with {what}")
            return stock(input, weight, block_size, weight_scale, input_scale, bias, **more)
        n, k = weight.shape
        has_cutlass = displaces_cutlass and cutlass_takes(LinearSpec(n, k, format))
        return _op(input, weight, list(block_size), weight_scale, input_scale, bias, has_cutlass)

    return sm12x_block_fp8_linear


def why_unsupported(block: Sequence[int] | None = None) -> str | None:
    # Each layer's sizes come with its calls, and the op then chooses between the two kernels.
    format = fp8_blocks((block[0], block[1])) if block else FP8_BLOCK
    if not (choice := card.choose(LinearSpec(1, 1, format), None)).takes:
        return choice.why
    if (backend := compat.get_exec().kernel.fp8_gemm_runner_backend) != "auto":
        return f"--fp8-gemm-backend {backend} was asked for"
    if compat.envs.SGLANG_OPT_MOE_QUANT_ONCE.get():
        return "SGLANG_OPT_MOE_QUANT_ONCE works only with SGLang's own"
    return card.why_unsupported()


def rounds_activation_scales(stock: Linear) -> bool:
    return getattr(stock, "keywords", {}).get("act_scale_ue8m0", False)


def _block_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    block: list[int],
    weight_scale: torch.Tensor,
    x_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    has_cutlass: bool,
) -> torch.Tensor:
    call = LinearArgs(x, weight, weight_scale, FP8_BLOCKS[block[0], block[1]], x_scale, bias)
    cutlass = compat.cutlass_w8a8_block_fp8_linear_with_fallback
    stock = cutlass if has_cutlass else compat.triton_w8a8_block_fp8_linear

    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        scales = None if batch.x_scale is None else batch.x_scale[:, 0]
        return stock(batch.x[:, 0], weights.weight[0], block, weight_scale, scales, bias)

    out = plans.try_linear(call, call.natural_dtype, _CUTLASS if has_cutlass else _TRITON, rival)
    return stock(x, weight, block, weight_scale, x_scale, bias) if out is None else out


def _block_linear_fake(
    x: torch.Tensor, weight: torch.Tensor, block: Any, scale: Any, x_scale: Any, *_: Any
) -> torch.Tensor:
    call = LinearArgs(x, weight, scale, block, x_scale)
    return call.new_output(call.natural_dtype)


def _wo_a(
    x: torch.Tensor, x_scale: torch.Tensor, weight: torch.Tensor, weight_scale: torch.Tensor
) -> torch.Tensor:
    """This build has no kernel of its own to fall back on."""
    call = LinearArgs(x, weight, weight_scale, FP8_BLOCK, x_scale)
    out = wo_a_plans.try_linear(call, torch.bfloat16, None)
    return reference_linear(call, torch.bfloat16) if out is None else out


def _wo_a_fake(x: torch.Tensor, x_scale: Any, weight: torch.Tensor, scale: Any) -> torch.Tensor:
    return LinearArgs(x, weight, scale, FP8_BLOCK, x_scale).new_output(torch.bfloat16)


_op = traced_only("sglang_block_linear", _block_linear, _block_linear_fake)
wo_a = traced_only("sglang_wo_a", _wo_a, _wo_a_fake)
