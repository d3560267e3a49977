"""The kernel class through which vLLM runs a block-FP8 linear layer on our kernels."""

from typing import Any

import torch

from sm12x_plugin.core.formats import FP8_BLOCKS, fp8_blocks
from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.vllm import compat, layers
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.policy import gates
from sm12x_plugin.runtime.arguments import ACTIVATION_DTYPES
from sm12x_plugin.runtime.dtypes import UE8M0_DTYPES, scale_values
from sm12x_plugin.runtime.op import traced_only

plans = CheckedPlans(log_once, "Sm12xLinearKernel", "vLLM's own kernel", layers.choose)
_CUTLASS, _TRITON = (
    compat.ENGINE.baseline(backend, backend, same_weights=True) for backend in ("cutlass", "triton")
)


class Sm12xLinearKernel(compat.Fp8BlockLinearKernel):
    """Takes only the GEMM, and leaves the weights as they were loaded.

    vLLM quantizes the input as it does for CUTLASS. So its passes still fuse that into a norm or
    an activation, and a batch that goes to CUTLASS takes the very steps that it would have.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.block = list(self.weight_group_shape)
        self.cutlass = None
        # Before 0.36, vLLM accepts shapes that its kernel then rejects.
        fits = not gates.cutlass_block_fp8_refusal(config.weight_shape, own_capability())
        if (
            self.block == [128, 128]
            and fits
            and accepts(compat.CutlassFp8BlockLinearKernel, config)
        ):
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
            # DeepSeek-V4 hands wo_a's weights straight to DeepGEMM, which has its own layout.
            if accepts(compat.DeepGemmFp8BlockLinearKernel, self.config):
                compat.DeepGemmFp8BlockLinearKernel(self.config).process_weights_after_loading(
                    layer
                )
            return
        super().process_weights_after_loading(layer)
        name = scale_name(layer)
        if getattr(layer, name).dtype in UE8M0_DTYPES:
            # The same values, in the one type that every reader of them takes.
            compat.replace_parameter(layer, name, scale_values(getattr(layer, name).data))
        self._check(layer.weight, getattr(layer, name))

    def _check(self, weight: torch.Tensor, scale: torch.Tensor) -> None:
        """Now, because vLLM's warm-up may never call this layer."""
        x, x_scale = weight.new_zeros(1, weight.shape[1]), scale.new_ones(1, scale.shape[1])
        call = LinearArgs(x, weight, scale, FP8_BLOCKS[self.block[0], self.block[1]], x_scale)
        plans.try_linear(call, self.config.out_dtype, _CUTLASS if self.cutlass else _TRITON)

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return _op(A, B, As, Bs, self.block, self.config.out_dtype, self.cutlass is not None)


def why_unsupported(config: Any) -> str | None:
    if (backend := _backend_asked_for()) != "auto":
        return f"the linear backend {backend} was asked for"
    if compat.envs.VLLM_BATCH_INVARIANT:
        return "kernel does not support batch invariance"
    weights, inputs = config.weight_quant_key, config.activation_quant_key
    if not (layers.is_plain_fp8(weights) and layers.is_plain_fp8(inputs)) or inputs.scale.static:
        return f"kernel does not support the quantization scheme {weights} x {inputs}"
    if inputs.scale.group_shape != (1, weights.scale.group_shape.col):
        return "the input's groups are not as wide as the weight's blocks"
    if config.out_dtype not in ACTIVATION_DTYPES:
        return f"kernel does not support {config.out_dtype} outputs"
    (n, k), (rows, columns) = config.weight_shape, weights.scale.group_shape
    # The op chooses between the two kernels, by batch size.
    choice = layers.choose(LinearSpec(n, k, fp8_blocks((rows, columns))), None)
    return None if choice.takes else choice.why


def _backend_asked_for() -> str:
    if (config := compat.get_current_vllm_config_or_none()) is None:
        return "auto"
    by_scheme = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
    return by_scheme.get("fp8_block_w8a8") or config.kernel_config.linear_backend


def scale_name(layer: Any) -> str:
    has_inverse = getattr(layer, "weight_scale_inv", None) is not None
    return "weight_scale_inv" if has_inverse else "weight_scale"


def accepts(kernel: type, config: Any) -> bool:
    return compat.is_supported_and_can_implement_kernel(kernel, config, None)[0]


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
    if (out := plans.try_linear(call, dtype, _CUTLASS if has_cutlass else _TRITON)) is not None:
        return out
    if has_cutlass:
        return compat.cutlass_scaled_mm(x, weight.T, x_scale, weight_scale.T, dtype)
    return compat.w8a8_triton_block_scaled_mm(x, weight, x_scale, weight_scale, block, dtype)


def _block_linear_fake(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, dtype, _ = rest
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


_op = traced_only("vllm_block_linear", _block_linear, _block_linear_fake)
