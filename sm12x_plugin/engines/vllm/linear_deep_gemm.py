"""The linear kernel class for UE8M0 checkpoints, whose large batches go to DeepGEMM.

DeepGEMM takes such weights as they are. Those with float32 scales it would requantize.
"""

import logging
from typing import Any, ClassVar

import torch
from vllm.model_executor.kernels.linear import DeepGemmFp8BlockScaledMMKernel
from vllm.model_executor.utils import replace_parameter

from sm12x_plugin.common.library import custom_op
from sm12x_plugin.common.scales import scale_values
from sm12x_plugin.engines.linear import try_linear
from sm12x_plugin.engines.vllm.linear import accepts, scale_name, trust
from sm12x_plugin.engines.vllm.log import log_once
from sm12x_plugin.engines.vllm.support import has_ue8m0_scales
from sm12x_plugin.linear.call import Call
from sm12x_plugin.policy.rivals import Rival

_BLOCK = (128, 128)
_DEEP_GEMM = Rival("vllm", "deep_gemm")


class Sm12xDeepGemmLinearKernel(DeepGemmFp8BlockScaledMMKernel):
    """vLLM lays out and warms up the layer for DeepGEMM; we keep a copy of the plain scales."""

    # Each of the two kernels quantizes the input in its own way, inside the op.
    apply_input_quant: ClassVar[bool] = False
    # For the op, which takes only tensors. It holds nothing that differs between layers.
    stock: ClassVar[Any] = None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        type(self).stock = DeepGemmFp8BlockScaledMMKernel(config)
        self.plain_scale: torch.Tensor | None = None

    def input_quant_key(self) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        name = scale_name(layer)
        plain = scale_values(getattr(layer, name).data)
        as_ue8m0 = plain.to(torch.float8_e8m0fnu)
        if not torch.equal(as_ue8m0.float(), plain):
            log_once(logging.WARNING, "DeepGEMM runs a layer whose scales are not UE8M0 after all")
            self.plain_scale = None
        elif not getattr(layer, "is_bmm", False):
            # A reload must keep the address that CUDA graphs hold.
            kept = torch.empty_like(plain) if self.plain_scale is None else self.plain_scale
            self.plain_scale = kept.copy_(plain)
            # In this type vLLM does not requantize the weights. This may write over `plain`.
            replace_parameter(layer, name, as_ue8m0)
            x = layer.weight.new_zeros(1, layer.weight.shape[1], dtype=torch.bfloat16)
            try_linear(trust, Call(x, layer.weight, kept, _BLOCK), x.dtype, _DEEP_GEMM)
        super().process_weights_after_loading(layer)

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return _op(A, B, Bs, self.plain_scale)


def suits(config: Any) -> bool:
    blocks = tuple(config.weight_quant_key.scale.group_shape)
    return (
        blocks == _BLOCK and has_ue8m0_scales() and accepts(DeepGemmFp8BlockScaledMMKernel, config)
    )


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    deep_gemm_scale: torch.Tensor,
    plain_scale: torch.Tensor | None,
) -> torch.Tensor:
    if plain_scale is not None:
        out = try_linear(trust, Call(x, weight, plain_scale, _BLOCK), x.dtype, _DEEP_GEMM)
        if out is not None:
            return out
    stock = Sm12xDeepGemmLinearKernel.stock
    values, scales = stock.quant_fp8.forward_cuda(x)
    return stock.apply_block_scaled_mm(A=values, B=weight, As=scales, Bs=deep_gemm_scale)


def _linear_fake(x: torch.Tensor, weight: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


_op = custom_op("vllm_deep_gemm_linear", _linear, _linear_fake)
