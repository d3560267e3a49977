"""The kernel classes through which vLLM runs a block-FP8 linear layer on our kernels."""

import functools
import logging
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from sm12x_plugin.autotune.dense import DenseLayer
from sm12x_plugin.core.formats import fp8_blocks
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import ENGINE, log_once
from sm12x_plugin.engines.vllm.server import SERVER, has_ue8m0_scales, is_plain_fp8, why_not_linear
from sm12x_plugin.ops.linear.op import LinearOp
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.linear.synthetic import meta_layer
from sm12x_plugin.policy import gates
from sm12x_plugin.runtime.dtypes import UE8M0_DTYPES, packed_block_scales, scale_values

_CUTLASS, _TRITON, _DEEP_GEMM = (
    ENGINE.baseline("linear", "fp8", name) for name in ("cutlass", "triton", "deep_gemm")
)
_BLOCK = 128, 128


class Sm12xLinearKernel(compat.Fp8BlockLinearKernel):
    """Takes only the GEMM, and leaves the weights as they were loaded.

    vLLM quantizes the input as it does for CUTLASS. So its passes still fuse that into a norm or
    an activation, and a batch that goes to CUTLASS takes the very steps that it would have.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        spec, dtype, self.cutlass = _spec_of(config), config.out_dtype, None
        baseline, kernel = _TRITON, functools.partial(_on_triton, list(spec.block), dtype)
        # Before 0.36, vLLM accepts shapes that its kernel then rejects.
        fits = not gates.cutlass_block_fp8_refusal(config.weight_shape, SERVER.capability())
        if fits and _accepts(compat.CutlassFp8BlockLinearKernel, config):
            self.cutlass = compat.CutlassFp8BlockLinearKernel(config)
            self.quant_fp8 = self.cutlass.quant_fp8
            baseline, kernel = _CUTLASS, functools.partial(_on_cutlass, dtype)
        self.dense = DenseLayer(SERVER, spec.format, baseline, kernel, dtype)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # `offer` has checked.

    def input_quant_key(self) -> Any:
        return self.cutlass and self.cutlass.input_quant_key()

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, "is_bmm", False):
            # DeepSeek-V4 hands its wo_a straight to DeepGEMM, which has a layout of its own.
            if _accepts(deep_gemm := compat.DeepGemmFp8BlockLinearKernel, self.config):
                deep_gemm(self.config).process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)
        if (scale := getattr(layer, name := scale_name(layer))).dtype in UE8M0_DTYPES:
            # The same values, in the one type that every reader of them takes.
            compat.replace_parameter(layer, name, scale_values(scale.data))
        self.dense.bind([layer.weight, getattr(layer, name)], is_quantized=True)
        layer.sm12x_dense = self.dense, ["weight", name]

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return self.dense(A, [B, Bs], As)


class Sm12xDeepGemmLinearKernel(compat.DeepGemmFp8BlockLinearKernel):
    """Shares a layer of a UE8M0 checkpoint, which DeepGEMM takes without requantizing it.

    vLLM lays the layer out for DeepGEMM. We read that layout too, so a reload reaches both.
    """

    # Each of the two kernels quantizes the input in its own way, inside the op.
    apply_input_quant: ClassVar[bool] = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        kernel = functools.partial(_on_deep_gemm, compat.DeepGemmFp8BlockLinearKernel(config))
        self.dense = DenseLayer(SERVER, fp8_blocks(_BLOCK, ue8m0=True), _DEEP_GEMM, kernel)
        like = meta_layer(_spec_of(config)._replace(format=self.dense.format))
        if SERVER.capability() >= (10, 0):
            like = like._replace(weight_scale=packed_block_scales(*config.weight_shape))
        SERVER.compile_ahead(LinearOp(like, config.out_dtype), _DEEP_GEMM)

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
        layer.sm12x_dense = self.dense, ["weight", name]
        super().process_weights_after_loading(layer)
        if not getattr(layer, "is_bmm", False):
            self.dense.bind([layer.weight, getattr(layer, name)])

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return self.dense(A, [B, Bs])


def offer(
    original: Callable[..., Any], config: Any, possible_kernels: Any, *args: Any, **kwargs: Any
) -> Any:
    """Put one of our classes first in line. `register_linear_kernel` would put it behind Marlin."""
    key = getattr(config, "activation_quant_key", None)
    if key is None or not key.scale.group_shape.is_per_group():
        pass
    elif reason := _why_unsupported(config):
        SERVER.leave("this block-FP8 linear layer", reason)
    else:
        is_shared = has_ue8m0_scales() and _accepts(compat.DeepGemmFp8BlockLinearKernel, config)
        ours = Sm12xDeepGemmLinearKernel if is_shared else Sm12xLinearKernel
        possible_kernels = {name: [ours, *kernels] for name, kernels in possible_kernels.items()}
    return original(config, possible_kernels, *args, **kwargs)


def scale_name(layer: Any) -> str:
    has_inverse = getattr(layer, "weight_scale_inv", None) is not None
    return "weight_scale_inv" if has_inverse else "weight_scale"


def _why_unsupported(config: Any) -> str | None:
    if reason := why_not_linear("fp8_block_w8a8", config.out_dtype):
        return reason
    weights, inputs = config.weight_quant_key, config.activation_quant_key
    if not (is_plain_fp8(weights) and is_plain_fp8(inputs)) or inputs.scale.static:
        return f"kernel does not support the quantization scheme {weights} x {inputs}"
    if inputs.scale.group_shape != (1, weights.scale.group_shape.col):
        return "the input's groups are not as wide as the weight's blocks"
    decision = SERVER.decide(_spec_of(config))
    return None if decision.takes else decision.why


def _spec_of(config: Any) -> LinearSpec:
    (n, k), (rows, columns) = config.weight_shape, config.weight_quant_key.scale.group_shape
    return LinearSpec(n, k, fp8_blocks((rows, columns)))


def _accepts(kernel: type, config: Any) -> bool:
    """Return whether one of vLLM's kernels for blocks of 128 can run a layer on this card."""
    is_usual = _spec_of(config).block == _BLOCK
    return is_usual and compat.is_supported_and_can_implement_kernel(kernel, config, None)[0]


def _on_cutlass(dtype: torch.dtype, *call: Tensor) -> Tensor:
    x, x_scale, _, weight, scale = call
    return compat.cutlass_scaled_mm(x, weight.T, x_scale, scale.T, dtype)


def _on_triton(block: list[int], dtype: torch.dtype, *call: Tensor) -> Tensor:
    x, x_scale, _, weight, scale = call
    return compat.w8a8_triton_block_scaled_mm(x, weight, x_scale, scale, block, dtype)


def _on_deep_gemm(kernel: Any, *call: Tensor) -> Tensor:
    x, _, _, weight, scale = call
    values, scales = kernel.quant_fp8.forward_cuda(x)
    return kernel.apply_block_scaled_mm(A=values, B=weight, As=scales, Bs=scale)
