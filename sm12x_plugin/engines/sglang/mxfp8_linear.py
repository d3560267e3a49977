"""SGLang's MXFP8 linear layers on our kernels, and DeepSeek-V4.1's, whose blocks are MXFP8's."""

import logging
from typing import Any

import torch

from sm12x_plugin.core.formats import MXFP8, MXFP8_BLOCKS
from sm12x_plugin.engines import swizzled
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.linear import (
    Linear,
    plans,
    rounds_activation_scales,
    why_unsupported,
)
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.runtime.op import traced_only

_FLASHINFER, _TRITON = map(compat.ENGINE.sharing, ("flashinfer_cutlass", "triton"))


def _leave(reason: str) -> None:
    log_once(logging.INFO, f"SGLang's own kernel runs MXFP8 linear layers: {reason}")


def beside_flashinfer(stock: Linear) -> Linear:
    """What the dispatch returns."""
    is_cutlass = getattr(stock, "keywords", None) == {"backend": "cutlass"}
    if reason := why_unsupported() or (not is_cutlass and "the plugin does not read its scales"):
        _leave(reason)
        return stock

    def sm12x_mxfp8_linear(
        input: torch.Tensor,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        input_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        **more: Any,
    ) -> torch.Tensor:
        if more:  # It has tuned FlashInfer for this batch, or wants another dtype.
            return stock(input, weight, weight_scale, input_scale, bias, **more)
        return _swizzled_op(input, weight, weight_scale, input_scale, bias)

    return sm12x_mxfp8_linear


def _swizzled_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    x_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    def flashinfer(x: torch.Tensor, weight: torch.Tensor, x_scale: Any = None) -> torch.Tensor:
        stock = compat.flashinfer_mxfp8_blockscaled_linear
        return stock(x, weight, scale, x_scale, bias, backend="cutlass")

    call = LinearArgs(x, weight, scale, MXFP8, x_scale, bias)
    out = swizzled.try_linear(plans, _FLASHINFER, flashinfer, call, call.natural_dtype)
    return flashinfer(x, weight, x_scale) if out is None else out


def in_place_of_triton(stock: Linear, block: Any, scale: torch.Tensor | None) -> Linear:
    """For a layer that has loaded. Our kernel reads only the exponents of its float32 scales."""
    stock = getattr(stock, "stock", stock)
    is_triton = getattr(stock, "func", None) is compat.triton_w8a8_block_fp8_linear
    is_mx = rounds_activation_scales(stock) and tuple(block or ()) == MXFP8_BLOCKS.block
    if scale is None or not (is_triton and is_mx):
        return stock
    reason, values = why_unsupported(), scale.float()
    if not reason and not torch.equal(values.to(torch.float8_e8m0fnu).float(), values):
        reason = "the scales are not the powers of two that the config promises"
    if reason:
        _leave(reason)
        return stock

    def sm12x_mx_block_linear(
        input: torch.Tensor,
        weight: torch.Tensor,
        block_size: list[int],
        weight_scale: torch.Tensor,
        input_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        **more: Any,
    ) -> torch.Tensor:
        if more or input_scale is not None:  # Those need not be powers of two.
            return stock(input, weight, block_size, weight_scale, input_scale, bias, **more)
        return _block_op(input, weight, weight_scale, None, bias)

    sm12x_mx_block_linear.stock = stock  # type: ignore[attr-defined]
    return sm12x_mx_block_linear


def _block_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    x_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    def stock(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        triton = compat.triton_w8a8_block_fp8_linear
        return triton(x, weight, [32, 32], scale, None, bias, act_scale_ue8m0=True)

    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        return stock(batch.x[:, 0], weights.weight[0])

    call = LinearArgs(x, weight, scale, MXFP8_BLOCKS, x_scale, bias)
    out = plans.try_linear(call, x.dtype, _TRITON, rival)
    return stock(x, weight) if out is None else out


def _fake(x: torch.Tensor, weight: torch.Tensor, scale: Any, x_scale: Any, _: Any) -> torch.Tensor:
    call = LinearArgs(x, weight, scale, MXFP8, x_scale)
    return call.new_output(call.natural_dtype)


_swizzled_op = traced_only("sglang_mxfp8_linear", _swizzled_linear, _fake)
_block_op = traced_only("sglang_mx_block_linear", _block_linear, _fake)
