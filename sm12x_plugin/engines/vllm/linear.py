"""The kernel classes through which vLLM runs a block-FP8 linear layer on our kernels."""

import logging
from typing import Any, ClassVar

import torch

from sm12x_plugin.core.formats import FP8_BLOCKS, fp8_blocks
from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.vllm import compat, layers
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.policy import gates
from sm12x_plugin.runtime.dtypes import PACKED_SCALES, UE8M0_DTYPES, scale_values
from sm12x_plugin.runtime.op import traced_only

plans = CheckedPlans(layers.chooser, Names("Sm12xLinearKernel", "vLLM's own kernel"), "linear")
_CUTLASS, _TRITON, _DEEP_GEMM = map(compat.ENGINE.sharing, ("cutlass", "triton", "deep_gemm"))
_BLOCK = (128, 128)
_FORMAT = fp8_blocks(_BLOCK, ue8m0=True)


class Sm12xLinearKernel(compat.Fp8BlockLinearKernel):
    """Takes only the GEMM, and leaves the weights as they were loaded.

    vLLM quantizes the input as it does for CUTLASS. So its passes still fuse that into a norm or
    an activation, and a batch that goes to CUTLASS takes the very steps that it would have.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.block = list(self.weight_group_shape)
        self.cutlass = None
        if _has_cutlass(config):
            self.cutlass = compat.CutlassFp8BlockLinearKernel(config)
            self.quant_fp8 = self.cutlass.quant_fp8

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        # The class is offered only where `why_unsupported` has no reason.
        return True, None

    def input_quant_key(self) -> Any:
        return self.cutlass and self.cutlass.input_quant_key()

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, "is_bmm", False):
            _lay_out_wo_a(self.config, layer)
            return
        super().process_weights_after_loading(layer)
        name = scale_name(layer)
        if getattr(layer, name).dtype in UE8M0_DTYPES:
            # The same values, in the one type that every reader of them takes.
            compat.replace_parameter(layer, name, scale_values(getattr(layer, name).data))
        # It is checked and raced now, because vLLM's warm-up may never call this layer.
        weight, scale = layer.weight, getattr(layer, name)
        x, x_scale = weight.new_zeros(1, weight.shape[1]), scale.new_ones(1, scale.shape[1])
        call = LinearArgs(x, weight, scale, FP8_BLOCKS[self.block[0], self.block[1]], x_scale)
        _try_block(call, self.config.out_dtype, self.cutlass is not None)

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return _op(A, B, As, Bs, self.block, self.config.out_dtype, self.cutlass is not None)


def why_unsupported(config: Any) -> str | None:
    if reason := layers.why_not_linear("fp8_block_w8a8", config.out_dtype):
        return reason
    weights, inputs = config.weight_quant_key, config.activation_quant_key
    if not (layers.is_plain_fp8(weights) and layers.is_plain_fp8(inputs)) or inputs.scale.static:
        return f"kernel does not support the quantization scheme {weights} x {inputs}"
    if inputs.scale.group_shape != (1, weights.scale.group_shape.col):
        return "the input's groups are not as wide as the weight's blocks"
    # The op chooses between the two kernels, by batch size.
    choice = layers.choose(_spec_of(config), None)
    return None if choice.takes else choice.why


def _spec_of(config: Any) -> LinearSpec:
    (n, k), (rows, columns) = config.weight_shape, config.weight_quant_key.scale.group_shape
    return LinearSpec(n, k, fp8_blocks((rows, columns)))


def scale_name(layer: Any) -> str:
    has_inverse = getattr(layer, "weight_scale_inv", None) is not None
    return "weight_scale_inv" if has_inverse else "weight_scale"


def _has_cutlass(config: Any) -> bool:
    # Before 0.36, vLLM accepts shapes that its kernel then rejects.
    fits = not gates.cutlass_block_fp8_refusal(config.weight_shape, own_capability())
    return fits and _accepts(compat.CutlassFp8BlockLinearKernel, config)


def _accepts(kernel: type, config: Any) -> bool:
    blocks = tuple(config.weight_quant_key.scale.group_shape)
    return blocks == _BLOCK and layers.accepts(kernel, config)


def _lay_out_wo_a(config: Any, layer: Any) -> None:
    """DeepSeek-V4 hands its weights straight to DeepGEMM, which has its own layout."""
    if _accepts(deep_gemm := compat.DeepGemmFp8BlockLinearKernel, config):
        deep_gemm(config).process_weights_after_loading(layer)


def _block_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    block: list[int],
    dtype: torch.dtype,
    has_cutlass: bool,
) -> torch.Tensor:
    """One op for both kernels, as vLLM compiles one graph for every batch size."""
    call = LinearArgs(x, weight, weight_scale, FP8_BLOCKS[block[0], block[1]], x_scale)
    out = _try_block(call, dtype, has_cutlass)
    return _stock_block(call, dtype, has_cutlass) if out is None else out


def _try_block(call: LinearArgs, dtype: torch.dtype, has_cutlass: bool) -> torch.Tensor | None:
    def rival(weights: LinearArgs, batch: Any) -> torch.Tensor:
        rows = Batch(batch.x[:, 0], batch.x_scale[:, 0])
        return _stock_block(call.on(rows)._replace(weight=weights.weight[0]), dtype, has_cutlass)

    return plans.try_linear(call, dtype, _CUTLASS if has_cutlass else _TRITON, rival)


def _stock_block(call: Any, dtype: torch.dtype, has_cutlass: bool) -> torch.Tensor:
    x, weight, weight_scale, format, x_scale, *_ = call
    if has_cutlass:
        return compat.cutlass_scaled_mm(x, weight.T, x_scale, weight_scale.T, dtype)
    block = list(format.block)
    return compat.w8a8_triton_block_scaled_mm(x, weight, x_scale, weight_scale, block, dtype)


def _block_linear_fake(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, dtype, _ = rest
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


_op = traced_only("vllm_block_linear", _block_linear, _block_linear_fake)


class Sm12xDeepGemmLinearKernel(compat.DeepGemmFp8BlockLinearKernel):
    """For UE8M0 checkpoints, which DeepGEMM takes without requantizing them.

    vLLM lays the layer out for DeepGEMM. We read that layout too, so a reload reaches both.
    """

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
            _try_ours(x, layer.weight, getattr(layer, name))  # To check and race it.

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return _deep_gemm_op(A, B, Bs)


def class_for(config: Any) -> type:
    """Return our kernel class for a layer that `why_unsupported` has no reason against."""
    is_shared = layers.has_ue8m0_scales() and _accepts(compat.DeepGemmFp8BlockLinearKernel, config)
    return Sm12xDeepGemmLinearKernel if is_shared else Sm12xLinearKernel


def _try_ours(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor | None:
    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        return _stock_deep_gemm(batch.x[:, 0], weights.weight[0], scale)

    # DeepGEMM repeats a block's scale for each of its rows.
    by_block = scale[:: _BLOCK[0]] if scale.dtype == PACKED_SCALES else scale
    return plans.try_linear(LinearArgs(x, weight, by_block, _FORMAT), x.dtype, _DEEP_GEMM, rival)


def _deep_gemm_linear(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    out = _try_ours(x, weight, scale)
    return _stock_deep_gemm(x, weight, scale) if out is None else out


def _stock_deep_gemm(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    stock = Sm12xDeepGemmLinearKernel.stock
    values, scales = stock.quant_fp8.forward_cuda(x)
    return stock.apply_block_scaled_mm(A=values, B=weight, As=scales, Bs=scale)


def _deep_gemm_linear_fake(x: torch.Tensor, weight: torch.Tensor, _: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]))


_deep_gemm_op = traced_only("vllm_deep_gemm_linear", _deep_gemm_linear, _deep_gemm_linear_fake)
