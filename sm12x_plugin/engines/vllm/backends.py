"""vLLM's kernels for the plugin's ops: what each is like, and which formats it takes."""

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.formats import MXFP8, Layout, WeightFormat
from sm12x_plugin.engines.base import Backend, always
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.policy.decide import Baseline

KERNELS = {
    **{
        name.lower(): Baseline(f"{name} (weight-only)", False, True, requantizes=False)
        for name in ("Marlin", "Humming", "Emulation")
    },
    "deepgemm": Baseline("DeepGEMM"),
    "b12x": Baseline("b12x", requantizes=False),
    **dict.fromkeys(("flashinfer", "trtllm"), Baseline("FlashInfer", requantizes=False)),
    "flashmla": Baseline("FlashMLA", requantizes=False),
    "cutlass": Baseline("CUTLASS", requantizes=False),
    "moerunner": Baseline("MoERunner", requantizes=False),
    "tilelang": Baseline("TileLang", requantizes=False),
    "triton": Baseline("Triton", native=False, requantizes=False),
}


def _has_ue8m0_scales(spec: LinearSpec) -> bool:
    return spec.format.scale == "ue8m0"


def _rounds_inputs(spec: LinearSpec) -> bool:
    return not spec.format.weight_only


BACKENDS = (
    Backend("moe", "fp8 mxfp8 mxfp4 nvfp4", "auto", is_default=always),
    Backend("moe", "fp8", "triton", Layout.AS_LOADED),
    Backend("moe", "mxfp8", "triton"),
    Backend("moe", "mxfp4", "triton_unfused"),
    Backend("moe", "fp8 mxfp8", "deep_gemm"),
    Backend("moe", "mxfp4", "deep_gemm", Layout.DEEP_GEMM),
    Backend("moe", "fp8 mxfp8 nvfp4", "cutlass"),
    Backend("moe", "fp8 mxfp8 mxfp4", "flashinfer_cutlass"),
    Backend("moe", "nvfp4", "flashinfer_cutlass", Layout.SWIZZLED),
    Backend("moe", "nvfp4", "flashinfer_b12x"),
    Backend("moe", "mxfp4 nvfp4", "b12x"),
    Backend("moe", "fp8 mxfp8 mxfp4 nvfp4", "marlin"),
    Backend("moe", "nvfp4", "humming"),

    Backend("linear", "fp8 mxfp8 mxfp4 mxfp6 nvfp4", "auto"),
    Backend("linear", "fp8", "deep_gemm", Layout.DEEP_GEMM, _has_ue8m0_scales),
    Backend("linear", "fp8", "cutlass", Layout.AS_LOADED, always),
    Backend("linear", "fp8", "triton", Layout.AS_LOADED, always),
    Backend("linear", "fp8", "flashinfer_cutlass"),
    Backend("linear", "mxfp8", "flashinfer_cutlass", Layout.SWIZZLED, always,
            "flashinfer:FlashInferCutlassMxfp8"),
    Backend("linear", "nvfp4", "flashinfer_cutlass", Layout.SWIZZLED, _rounds_inputs,
            "flashinfer:FlashInferCutlassNvFp4"),
    Backend("linear", "nvfp4", "cutlass", Layout.SWIZZLED, _rounds_inputs, "cutlass:CutlassNvFp4"),
    Backend("linear", "mxfp8", "marlin", None, always, "marlin:MarlinMxfp8"),
    Backend("linear", "mxfp4", "marlin", None, always, "marlin:MarlinMxFp4"),
    Backend("linear", "nvfp4", "marlin", None, always, "marlin:MarlinNvFp4"),
    Backend("linear", "fp8 mxfp6", "marlin"),
    Backend("linear", "mxfp4", "humming", None, always, "humming:HummingMxFp4"),
    Backend("linear", "mxfp6", "humming", None, always, "humming:HummingMxFp6"),
    Backend("linear", "nvfp4", "humming", None, always, "humming:HummingNvFp4"),
    Backend("linear", "mxfp8", "humming"),
    Backend("linear", "mxfp6", "emulation", None, always, "emulation:EmulationMxfp6"),
    Backend("linear", "mxfp8", "emulation"),
    Backend("linear", "nvfp4", "flashinfer_b12x"),
    Backend("linear", "fp8 mxfp8 mxfp4 mxfp6 nvfp4", "b12x"),

    Backend("mhc", "unquantized", "tilelang", Layout.AS_LOADED, always),
)  # fmt: skip


def dense_as_loaded(model: Model, format: WeightFormat) -> WeightFormat:
    """Return MXFP8 for DeepSeek-V4.1's blocks, whose scales vLLM spreads over their rows."""
    is_v41 = model.is_v41 and model.producer == "native"
    return MXFP8 if is_v41 and (format.block, format.scale) == ((32, 32), "ue8m0") else format
