"""Runs SGLang's linear layers, and DeepSeek-V4's wo_a, on our kernels.

For FP8 and MXFP8, SGLang picks a function for each call, and that gets tensors and no layer. So
those layers bind at their first call.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sm12x_plugin.autotune.dense import DenseLayer
from sm12x_plugin.core.formats import FP8_BLOCK, FP8_BLOCKS, MXFP8, MXFP8_BLOCKS, NVFP4, fp8_blocks
from sm12x_plugin.engines import nvfp4
from sm12x_plugin.engines.linear import Process, load_layer
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import ENGINE
from sm12x_plugin.engines.sglang.server import SERVER
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.policy.decide import why_off
from sm12x_plugin.policy.gates import cutlass_takes
from sm12x_plugin.runtime.dtypes import SCALE_DTYPES

Linear = Callable[..., Tensor]


def dispatch_blocks(
    original: Callable[..., Linear], weight_block_size: Any = None, *args: Any, **kwargs: Any
) -> Linear:
    """Return our function for block FP8, or SGLang's own, which its callers know by identity."""
    own = original(weight_block_size, *args, **kwargs)
    if _is_for_mx_blocks(own, weight_block_size):
        return own  # Until its scales have loaded.
    reason = _why_unsupported(weight_block_size)
    if not reason and _rounds_activation_scales(own):
        reason = "kernel does not round activation scales to powers of two"
    if reason:
        SERVER.leave("block-FP8 linear layers", reason)
        return own
    has_cutlass = own is compat.cutlass_w8a8_block_fp8_linear_with_fallback

    def sm12x_block_fp8_linear(
        input: Tensor,
        weight: Tensor,
        block_size: list[int],
        weight_scale: Tensor,
        input_scale: Tensor | None = None,
        bias: Tensor | None = None,
        **more: Any,
    ) -> Tensor:
        dense = _BESIDE_TRITON.get((block_size[0], block_size[1]))
        if more or weight_scale.dtype not in SCALE_DTYPES or dense is None:
            if not torch.compiler.is_compiling():
                what = ", ".join(more) or f"{weight_scale.dtype} scales in blocks of {block_size}"
                SERVER.leave("a linear layer", f"it has {what}", logging.WARNING)
            return own(input, weight, block_size, weight_scale, input_scale, bias, **more)
        if has_cutlass and cutlass_takes(LinearSpec(len(weight), weight.shape[1], dense.format)):
            dense = _BESIDE_CUTLASS
        return dense(input, [weight, weight_scale], input_scale, bias)

    vars(sm12x_block_fp8_linear)["dense"] = _BESIDE_TRITON.get(tuple(weight_block_size or ()))
    return sm12x_block_fp8_linear


def dispatch_mxfp8(original: Callable[[], Linear]) -> Linear:
    """Return our function for MXFP8, if SGLang's own is FlashInfer's CUTLASS."""
    own = original()
    is_cutlass = getattr(own, "keywords", None) == {"backend": "cutlass"}
    if reason := _why_unsupported() or (not is_cutlass and "the plugin does not read its scales"):
        SERVER.leave("MXFP8 linear layers", reason)
        return own

    def sm12x_mxfp8_linear(
        input: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        input_scale: Tensor | None = None,
        bias: Tensor | None = None,
        **more: Any,
    ) -> Tensor:
        if more:  # It has tuned FlashInfer for this batch, or wants another dtype.
            return own(input, weight, weight_scale, input_scale, bias, **more)
        return _BESIDE_FLASHINFER(input, [weight, weight_scale], input_scale, bias)

    return sm12x_mxfp8_linear


def process_mx_blocks(original: Process, self: Any, layer: Any) -> None:
    """Take DeepSeek-V4.1's blocks of 32 as MXFP8, if their scales are all powers of two."""
    original(self, layer)
    own = getattr(self.w8a8_block_fp8_linear, "own", self.w8a8_block_fp8_linear)
    self.w8a8_block_fp8_linear, scale = own, getattr(layer, "weight_scale_inv", None)
    is_triton = getattr(own, "func", None) is compat.triton_w8a8_block_fp8_linear
    block = self.quant_config.weight_block_size
    if scale is None or not (is_triton and _is_for_mx_blocks(own, block)):
        return
    reason, values = _why_unsupported(), scale.float()
    if not reason and not torch.equal(values.to(torch.float8_e8m0fnu).float(), values):
        reason = "the scales are not the powers of two that the config promises"
    if reason:
        SERVER.leave("MXFP8 linear layers", reason)
        return

    def sm12x_mx_block_linear(
        input: Tensor,
        weight: Tensor,
        block_size: list[int],
        weight_scale: Tensor,
        input_scale: Tensor | None = None,
        bias: Tensor | None = None,
        **more: Any,
    ) -> Tensor:
        if more or input_scale is not None:  # Those need not be powers of two.
            return own(input, weight, block_size, weight_scale, input_scale, bias, **more)
        return _MX_BLOCKS(input, [weight, weight_scale], None, bias)

    vars(sm12x_mx_block_linear).update(own=own, dense=_MX_BLOCKS)
    self.w8a8_block_fp8_linear = sm12x_mx_block_linear


def process_nvfp4(original: Process, self: Any, layer: Any) -> None:
    """Finish loading one of ModelOpt's NVFP4 layers, and leave our product in `self.sm12x`."""
    self.sm12x, format = None, NVFP4._replace(weight_only="A16" in type(self).__name__)
    backend = "marlin" if format.weight_only else compat.get_fp4_gemm_runner_backend().value
    n, width = layer.weight.shape
    decision = SERVER.decide(LinearSpec(n, format.columns_in(width), format))
    if reason := _why_not_nvfp4(self, layer, backend) if decision.takes else decision.why:
        SERVER.leave("this NVFP4 linear layer", reason)
        original(self, layer)
        return
    # `nvfp4.process_merged` has given all parts of a merged layer the same one.
    nvfp4.keep(layer, "sm12x_scale", layer.weight_scale_2.max().float())
    baseline = ENGINE.baseline("linear", "nvfp4", backend)
    names, largest = ["weight", "weight_scale", "sm12x_scale"], None
    if baseline.layout:
        names = ["weight", "weight_scale_interleaved", "sm12x_scale", "input_scale_inv", "alpha"]
        largest = nvfp4.largest_input(layer.input_scale)
    apply = type(self).apply
    self.sm12x = load_layer(SERVER, format, baseline, self, layer, original, apply, names, largest)


def apply_nvfp4(original: Linear, self: Any, layer: Any, x: Any, bias: Any = None) -> Tensor:
    """Run an NVFP4 layer. A tuple is an input that the model has rounded to four bits already."""
    if (ours := getattr(self, "sm12x", None)) is None or isinstance(x, tuple):
        return original(self, layer, x, bias)
    return ours(layer, x, bias)


def wo_a_einsum(
    original: Linear,
    o_fp8: Tensor,
    o_s: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    recipe: tuple[int, int, int],
    out: Any = None,
    **more: Any,
) -> Tensor:
    """Run wo_a if its scales are plain float32. On sm_12x, SGLang then has no DeepGEMM for it."""
    is_plain = tuple(recipe) == (1, 128, 128) and not (more or isinstance(out, tuple))
    if not is_plain or why_off("linear", SERVER.capability(o_fp8.device.index), SERVER.options()):
        return original(o_fp8, o_s, weight, weight_scale, recipe, out, **more)
    result = _WO_A(o_fp8, [weight, weight_scale], o_s)
    return result if out is None else out.copy_(result)


def _why_unsupported(block: Sequence[int] | None = None) -> str | None:
    # Each layer's sizes come with its calls, and it is then decided by batch size.
    format = fp8_blocks((block[0], block[1])) if block else FP8_BLOCK
    if not (decision := SERVER.decide(LinearSpec(1, 1, format))).takes:
        return decision.why
    if (backend := compat.get_exec().kernel.fp8_gemm_runner_backend) != "auto":
        return f"--fp8-gemm-backend {backend} was asked for"
    if compat.envs.SGLANG_OPT_MOE_QUANT_ONCE.get():
        return "SGLANG_OPT_MOE_QUANT_ONCE works only with SGLang's own"
    return SERVER.why_unsupported()


def _why_not_nvfp4(method: Any, layer: Any, backend: str) -> str | None:
    if backend not in ("flashinfer_cutlass", "marlin"):
        return f"the plugin does not take NVFP4 layers from {backend}"
    if compat.get_exec().kernel.fp4_gemm_runner_backend == "marlin":
        return "its Marlin kernel was asked for"
    if backend == "marlin" and not hasattr(layer, "input_size"):
        return "SGLang knows a quantized head by Marlin's layout"
    if getattr(method.quant_config, "is_awq", False):
        return "kernel does not support AWQ's scales on the input"
    if getattr(layer, "_interleave_for_swiglu_fusion", False):
        return "the model fuses its activation into this layer"
    return SERVER.why_unsupported()


def _rounds_activation_scales(function: Linear) -> bool:
    return getattr(function, "keywords", {}).get("act_scale_ue8m0", False)


def _is_for_mx_blocks(function: Linear, block: Sequence[int] | None) -> bool:
    return _rounds_activation_scales(function) and tuple(block or ()) == MXFP8_BLOCKS.block


def _on_blocks(name: str, block: Sequence[int], *call: Tensor, **options: Any) -> Tensor:
    x, x_scale, bias, weight, scale = call
    return ENGINE.load(name)(x, weight, list(block), scale, x_scale, bias, **options)


def _on_flashinfer(x: Tensor, x_scale: Any, bias: Any, weight: Tensor, scale: Tensor) -> Tensor:
    linear = compat.flashinfer_mxfp8_blockscaled_linear
    return linear(x, weight, scale, x_scale, bias, backend="cutlass")


def _in_torch(x: Tensor, x_scale: Tensor, _: None, weight: Tensor, scale: Tensor) -> Tensor:
    return reference_linear(LinearArgs(x, weight, scale, FP8_BLOCK, x_scale), torch.bfloat16)


_TRITON = ENGINE.baseline("linear", "fp8", "triton")
_on_triton = functools.partial(_on_blocks, "triton_w8a8_block_fp8_linear")
_BESIDE_TRITON = {
    block: DenseLayer(SERVER, format, _TRITON, functools.partial(_on_triton, block))
    for block, format in FP8_BLOCKS.items()
}
_BESIDE_CUTLASS = DenseLayer(
    SERVER,
    FP8_BLOCK,
    ENGINE.baseline("linear", "fp8", "cutlass"),
    functools.partial(_on_blocks, "cutlass_w8a8_block_fp8_linear_with_fallback", (128, 128)),
)
_MX_BLOCKS = DenseLayer(
    SERVER, MXFP8_BLOCKS, _TRITON, functools.partial(_on_triton, (32, 32), act_scale_ue8m0=True)
)
_BESIDE_FLASHINFER = DenseLayer(
    SERVER, MXFP8, ENGINE.baseline("linear", "mxfp8", "flashinfer_cutlass"), _on_flashinfer
)
# Such a build has no kernel of its own to fall back on.
_WO_A = DenseLayer(SERVER, FP8_BLOCK, None, _in_torch)
