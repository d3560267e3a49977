"""SGLang's kernels for the plugin's ops: what each is like, and which formats it takes."""

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.formats import MXFP8_BLOCKS, Layout, WeightFormat
from sm12x_plugin.engines.base import Backend, always
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.policy.gates import cutlass_takes

KERNELS = {
    "flashinfermxfp4": Baseline("flashinfer_mxfp4", requantizes=False),
    "flashinfercutlass": Baseline("flashinfer_cutlass", requantizes=False),
    "marlin": Baseline("marlin", native=False, weight_only=True, requantizes=False),
    "cutlass": Baseline("cutlass", requantizes=False),
    "tilelang": Baseline("TileLang", requantizes=False),
    "triton": Baseline("triton", native=False, requantizes=False),
}


def _rounds_inputs(spec: MoeSpec | LinearSpec) -> bool:
    return not spec.format.weight_only


BACKENDS = (
    Backend("moe", "fp8 mxfp8 mxfp4 nvfp4", "auto"),
    Backend("moe", "fp8", "triton", Layout.AS_LOADED, always),
    Backend("moe", "mxfp8 mxfp4", "triton"),
    Backend("moe", "fp8 mxfp8 mxfp4", "deep_gemm"),
    Backend("moe", "fp8 mxfp8 mxfp4", "cutlass"),
    Backend("moe", "mxfp4", "flashinfer_mxfp4", Layout.SWIZZLED, always),
    Backend("moe", "fp8 mxfp8", "flashinfer_cutlass"),
    Backend("moe", "nvfp4", "flashinfer_cutlass", Layout.SWIZZLED, _rounds_inputs),
    Backend("moe", "nvfp4", "flashinfer_cutedsl"),
    Backend("moe", "fp8 mxfp8 mxfp4", "marlin"),
    Backend("moe", "nvfp4", "marlin", None, always),

    Backend("linear", "fp8 mxfp8 mxfp8_blocks nvfp4", "auto"),
    Backend("linear", "fp8", "cutlass", Layout.AS_LOADED, cutlass_takes),
    Backend("linear", "fp8 mxfp8_blocks", "triton", Layout.AS_LOADED, always),
    Backend("linear", "mxfp8", "triton"),
    Backend("linear", "fp8 mxfp8 mxfp8_blocks", "deep_gemm"),
    Backend("linear", "mxfp8 mxfp8_blocks", "cutlass"),
    Backend("linear", "fp8 mxfp8_blocks", "flashinfer_cutlass"),
    Backend("linear", "mxfp8 nvfp4", "flashinfer_cutlass", Layout.SWIZZLED, _rounds_inputs),
    Backend("linear", "nvfp4", "flashinfer_cutedsl"),
    Backend("linear", "nvfp4", "marlin", None, always),

    # DeepSeek-V4.1's delayed form has kernels of its own, which the plugin does not hook.
    Backend("mhc", "unquantized", "tilelang", Layout.AS_LOADED, lambda spec: not spec.delayed),
)  # fmt: skip


def dense_as_loaded(model: Model, format: WeightFormat) -> WeightFormat:
    """Return MXFP8 for UE8M0 blocks of 32, whose activations' scales SGLang rounds too."""
    return MXFP8_BLOCKS if (format.block, format.scale) == (MXFP8_BLOCKS.block, "ue8m0") else format
