"""The linear kernel class for UE8M0 checkpoints, whose large batches go to DeepGEMM.

DeepGEMM takes such weights as they are. Those with float32 scales it would requantize.
"""

import logging
from typing import Any, ClassVar

import torch

from sm12x_plugin.core.formats import fp8_blocks
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.layers import has_ue8m0_scales
from sm12x_plugin.engines.vllm.linear import accepts, plans, scale_name
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.runtime.dtypes import PACKED_UE8M0, scale_values
from sm12x_plugin.runtime.op import traced_only

_BLOCK = (128, 128)
_FORMAT = fp8_blocks(_BLOCK, ue8m0=True)
_DEEP_GEMM = compat.ENGINE.baseline("deep_gemm", "deep_gemm", same_weights=True)


class Sm12xDeepGemmLinearKernel(compat.DeepGemmFp8BlockLinearKernel):
    """vLLM lays the layer out for DeepGEMM. We read that layout too, so a reload reaches both."""

    # Each of the two kernels quantizes the input in its own way, inside the op.
    apply_input_quant: ClassVar[bool] = False
    # For the op, which takes only tensors. It holds nothing that differs between layers.
    stock: ClassVar[Any] = None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        type(self).stock = compat.DeepGemmFp8BlockLinearKernel(config)

    def input_quant_key(self) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        name = scale_name(layer)
        plain = scale_values(getattr(layer, name).data)
        as_ue8m0 = plain.to(torch.float8_e8m0fnu)
        if torch.equal(as_ue8m0.float(), plain):
            # In this type vLLM does not requantize the weights.
            compat.replace_parameter(layer, name, as_ue8m0)
        else:
            message = "vLLM requantizes a layer for DeepGEMM, as its scales are not UE8M0 after all"
            log_once(logging.WARNING, message)
        super().process_weights_after_loading(layer)
        if not getattr(layer, "is_bmm", False):
            x = layer.weight.new_zeros(1, layer.weight.shape[1], dtype=torch.bfloat16)
            _try_ours(x, layer.weight, getattr(layer, name))  # For the start-up check.

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return _op(A, B, Bs)


def suits(config: Any) -> bool:
    blocks = tuple(config.weight_quant_key.scale.group_shape)
    return (
        blocks == _BLOCK
        and has_ue8m0_scales()
        and accepts(compat.DeepGemmFp8BlockLinearKernel, config)
    )


def _try_ours(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor | None:
    if scale.dtype == PACKED_UE8M0:
        scale = scale[:: _BLOCK[0]]  # DeepGEMM repeats a block's scale for each of its rows.
    return plans.try_linear(LinearArgs(x, weight, scale, _FORMAT), x.dtype, _DEEP_GEMM)


def _linear(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if (out := _try_ours(x, weight, scale)) is not None:
        return out
    stock = Sm12xDeepGemmLinearKernel.stock
    values, scales = stock.quant_fp8.forward_cuda(x)
    return stock.apply_block_scaled_mm(A=values, B=weight, As=scales, Bs=scale)


def _linear_fake(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


_op = traced_only("vllm_deep_gemm_linear", _linear, _linear_fake)
