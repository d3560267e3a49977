"""Which family of kernels vLLM picks for a layer when no flag names one.

vLLM can answer only in a process that has imported it beside the card, so this restates its
choices. The tests hold it to the real selection, for each format and capability.
"""

import os

from sm12x_plugin.checkpoint.model import Experts, Model
from sm12x_plugin.checkpoint.quantization import FP8_FORMATS, Format, Scheme, targets_layer
from sm12x_plugin.core.capability import has_fp8, is_sm12x
from sm12x_plugin.engines import source
from sm12x_plugin.engines.vllm.compat import ENGINE, LAYERS, LINEAR_KERNELS
from sm12x_plugin.policy.deployment import NONE, UNKNOWN, UNQUANTIZED, Deployment

CUTLASS = "CUTLASS"
DEEP_GEMM = "DeepGEMM"
FLASHINFER = "FlashInfer"
HUMMING = "Humming (weight-only)"
MARLIN = "Marlin (weight-only)"
TORCH = "torch"
TRITON = "Triton"

_COMPRESSED_MOE = (
    f"{LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
)
_NATIVE_BLOCK = (128, 128)
# vLLM keeps these off DeepGEMM on Blackwell, where it costs them accuracy.
_NO_DEEP_GEMM = ("qwen3_5_text", "qwen3_5_moe_text")


def switched_off(variable: str) -> bool:
    return os.environ.get(variable, "1").strip() == "0"


def as_loaded(model: Model) -> Scheme:
    """vLLM spreads the scales of DeepSeek-V4.1's blocks over their rows, which makes MXFP8."""
    dense = model.dense
    is_v41 = model.model_type.startswith("deepseek_v41") and model.producer == "native"
    return Scheme(Format.MXFP8) if is_v41 and dense.block == (32, 32) and dense.ue8m0 else dense


class Stock:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.model = deployment, deployment.model
        self.capability, software = deployment.capability, deployment.software
        self.hopper, self.sm10x = self.capability[0] == 9, self.capability[0] == 10
        self.blackwell = self.sm10x or is_sm12x(self.capability)
        # Before 0.34, vLLM picks these two without looking for their compiler.
        trusting = not self._has("vllm.utils.deep_gemm:is_deep_gemm_supported", "nvcc")
        cubins = "flashinfer-cubin" in software.versions or os.environ.get(
            "VLLM_HAS_FLASHINFER_CUBIN", "0"
        ) not in ("0", "")
        self.flashinfer = trusting or cubins or bool(software.nvcc and software.ninja)
        self.deep_gemm = (
            (self.hopper or self.blackwell)
            and (trusting or (software.nvcc or (0, 0)) >= (12, 9))
            and not switched_off("VLLM_USE_DEEP_GEMM")
        )
        prefers_humming = self._has(
            f"{LINEAR_KERNELS}:_resolve_backend_kernels", "prioritize_humming"
        )
        self.weight_only = HUMMING if self.hopper and prefers_humming else MARLIN

    def experts(self, experts: Experts) -> str:
        scheme = experts.scheme
        activations = "silu", "swish", *(["swigluoai"] if scheme.format is Format.MXFP8 else [])
        if not self._is_known(scheme) or experts.activation not in activations:
            return UNKNOWN
        if self._misses_experts():
            return UNQUANTIZED
        if self._is_refused(scheme):
            return NONE
        if scheme.format in FP8_FORMATS:
            return self._fp8_experts(experts)
        if scheme.format is Format.MXFP4 and self.model.producer == "compressed-tensors":
            if self.hopper and self.flashinfer and ENGINE.is_among(">=0.36"):
                return FLASHINFER
            return CUTLASS if self.sm10x else MARLIN
        if scheme.weight_only or not self.blackwell:
            return self.weight_only
        if scheme.format is Format.NVFP4:
            return FLASHINFER if self.flashinfer else CUTLASS
        if self.sm10x and self.flashinfer:
            return FLASHINFER
        return DEEP_GEMM if scheme.format is Format.MXFP4 and self.deep_gemm else MARLIN

    def dense(self, scheme: Scheme) -> str:
        if scheme.format is Format.UNQUANTIZED:
            return TORCH
        if not self._is_known(scheme):
            return UNKNOWN
        if self._is_refused(scheme) or (scheme.format is Format.MXFP4 and self.capability < (8, 0)):
            return NONE
        if scheme.format in FP8_FORMATS:
            return self._fp8_dense(scheme)
        if scheme.weight_only:
            native = scheme.format is Format.NVFP4 and self.sm10x and self.flashinfer
            return FLASHINFER if native else self.weight_only
        if self.blackwell and self.flashinfer:
            return FLASHINFER
        return CUTLASS if self.blackwell and scheme.format is Format.NVFP4 else self.weight_only

    def _fp8_experts(self, experts: Experts) -> str:
        kind, block = experts.scheme.format, self.deployment.expert_block(experts)
        compressed = self.model.producer == "compressed-tensors"
        if block and block != _NATIVE_BLOCK:
            # Only the native loader refines scales, and only Triton takes other blocks.
            refinable = block == experts.scheme.block or not compressed
            return TRITON if refinable and min(block) >= 32 and has_fp8(self.capability) else NONE
        if not has_fp8(self.capability) or (compressed and kind is Format.FP8_TENSOR):
            return self.weight_only
        if kind is Format.FP8_BLOCK and self.blackwell:
            if self.sm10x and self.flashinfer:
                return FLASHINFER
            if self._blocks_go_to_deep_gemm() and not switched_off("VLLM_MOE_USE_DEEP_GEMM"):
                return DEEP_GEMM
        if kind is Format.FP8_STATIC and self.flashinfer and (self.hopper or self.blackwell):
            return FLASHINFER
        has_cutlass = compressed and kind is not Format.FP8_BLOCK and (self.hopper or self.sm10x)
        return CUTLASS if has_cutlass else TRITON

    def _fp8_dense(self, scheme: Scheme) -> str:
        if not has_fp8(self.capability):
            return HUMMING if self.model.producer == "compressed-tensors" else MARLIN
        if scheme.format is Format.FP8_STATIC and self.blackwell and self.flashinfer:
            return FLASHINFER
        if scheme.format is not Format.FP8_BLOCK:
            return CUTLASS
        if scheme.block != _NATIVE_BLOCK or self.capability == (8, 9):
            return self.weight_only
        fits = self._blocks_go_to_deep_gemm() and self.model.dtype != "float16"
        return DEEP_GEMM if fits else CUTLASS

    def _misses_experts(self) -> bool:
        """Newer releases try a config's patterns on the names of DeepSeek-V4's own checkpoint."""
        model = self.model
        if not (model.is_v4 and model.producer == "compressed-tensors"):
            return False
        by_own_names = self._has(f"{_COMPRESSED_MOE}:", "ckpt_gate_proj_name")
        return by_own_names and not targets_layer(
            model.quantization, "model.layers.3.ffn.experts.0.w2"
        )

    def _blocks_go_to_deep_gemm(self) -> bool:
        return self.deep_gemm and not (self.blackwell and self.model.model_type in _NO_DEEP_GEMM)

    def _is_known(self, scheme: Scheme) -> bool:
        known_card = (7, 5) <= self.capability < (10, 0) or self.blackwell
        known_format = scheme.format not in (Format.UNQUANTIZED, Format.OTHER) and not (
            scheme.format in FP8_FORMATS and scheme.weight_only
        )
        return known_card and known_format and self.model.model_type != "gpt_oss"

    def _is_refused(self, scheme: Scheme) -> bool:
        producer = self.model.producer
        needs_ampere = (scheme.format is Format.MXFP8 and producer != "compressed-tensors") or (
            scheme.format in FP8_FORMATS and producer == "modelopt"
        )
        return needs_ampere and self.capability < (8, 0)

    def _has(self, target: str, code: str) -> bool:
        """With no vLLM installed, the forecast is for the newest that the plugin supports."""
        return "vllm" not in self.deployment.software.versions or source.mentions(target, code)
