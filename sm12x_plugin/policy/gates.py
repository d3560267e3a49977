"""Other libraries' kernels, and the capabilities that each runs on.

Capabilities are listed, never compared: sm_90, sm_100 and sm_120 each have tensor core
instructions that the others lack.
"""

from dataclasses import dataclass

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.capability import Capability, dotted
from sm12x_plugin.ops.linear.spec import LinearSpec

E5M2_REMEDY = "Use a checkpoint in E4M3."

_DATACENTER_BLACKWELL = ((10, 0), (10, 3), (10, 7))
_SM12X = ((12, 0), (12, 1))
_WITH_FP4 = (*_DATACENTER_BLACKWELL, (11, 0), *_SM12X)
_KNOWN = ((7, 0), (7, 5), (8, 0), (8, 6), (8, 7), (8, 9), (9, 0), *_WITH_FP4)


@dataclass(frozen=True)
class Gate:
    capabilities: tuple[Capability, ...]
    why: str
    # Its name in `flashinfer.mm_fp4`, whose answer for the installed version replaces the list.
    fp4_backend: str | None = None
    # Where FlashInfer lists the backend, and then rejects the call that the engine makes.
    rejected_on: tuple[Capability, ...] = ()

    def runs_on(self, capability: Capability) -> bool:
        if capability in self.rejected_on:
            return False
        answer = self._flashinfer_supports(capability)
        return capability in self.capabilities if answer is None else answer

    def refusal(self, name: str, capability: Capability) -> str | None:
        """Return why the kernel, which the engine knows by this name, cannot run on the card."""
        if self.runs_on(capability):
            return None
        needed = (dotted(c) for c in _KNOWN if self.runs_on(c))
        return (
            f"{name} cannot run on capability {dotted(capability)}: it needs one of "
            f"{', '.join(needed)} ({self.why})"
        )

    def _flashinfer_supports(self, capability: Capability) -> bool | None:
        if self.fp4_backend is None:
            return None
        try:
            from flashinfer import mm_fp4

            return bool(
                mm_fp4.is_backend_supported(self.fp4_backend, 10 * capability[0] + capability[1])
            )
        except Exception:  # It is missing, too old to say, or fails to load on this machine.
            return None


_NO_FP4 = "earlier cards have no FP4 tensor cores"
_TCGEN05 = "it is built on tcgen05 instructions, which only those cards have"

TRTLLM_FP4_GEMM = Gate(_DATACENTER_BLACKWELL, _TCGEN05, "trtllm")
CUDNN_FP4_GEMM = Gate(_WITH_FP4, _NO_FP4, "cudnn")
CUTLASS_FP4_GEMM = Gate(_WITH_FP4, _NO_FP4, "cutlass")
B12X_FP4_GEMM = Gate(_SM12X, "it is built on instructions that only those cards have", "b12x")
FBGEMM_FP4_GEMM = Gate(_WITH_FP4, _NO_FP4)
CUTE_DSL_NVFP4_GEMM = Gate(
    (*_DATACENTER_BLACKWELL, *_SM12X), "FlashInfer has it for no other card", "cute-dsl"
)
CUTE_DSL_MXFP4_GEMM = Gate(
    _DATACENTER_BLACKWELL,
    "FlashInfer's CuTe DSL GEMM takes only NVFP4 on sm_12x, and nothing on other cards",
    "cute-dsl",
    rejected_on=_SM12X,
)
TRTLLM_MOE = Gate(_DATACENTER_BLACKWELL, _TCGEN05)
CUTE_DSL_MOE = Gate(_DATACENTER_BLACKWELL, _TCGEN05)
FLASHINFER_MXFP4_MOE = Gate(
    ((9, 0), *_DATACENTER_BLACKWELL, *_SM12X), "FlashInfer has it for no other card"
)
CUTLASS_NVFP4_MOE = Gate(_WITH_FP4, _NO_FP4)
MARLIN_NVFP4 = Gate(tuple(c for c in _KNOWN if c >= (8, 0)), "it needs bfloat16 tensor cores")
SGLANG_MXFP8_MOE = Gate(_DATACENTER_BLACKWELL, "SGLang lays the weights out for no other card")


def cutlass_block_fp8_refusal(shape: tuple[int, int], capability: Capability) -> str | None:
    n, k = shape
    if capability in _SM12X and (n % 128 or k % 128):
        return f"CUTLASS's block-FP8 GEMM needs sides in multiples of 128 here, not {n} x {k}"
    return None


def cutlass_takes(layer: LinearSpec) -> bool:
    """Return whether CUTLASS takes a layer on sm_12x. The others fall back on Triton."""
    return layer.n % 128 == layer.k % 128 == 0 and layer.format.block == (128, 128)


def nvfp4_shape_refusal(hidden: int, inner: int) -> str | None:
    """Return why FlashInfer rejects NVFP4 experts whose share on a rank has these sizes."""
    if hidden % 64 or inner % 64:
        sizes = f"{hidden} x {inner}"
        return f"flashinfer_cutlass needs experts in multiples of 64, and a rank's are {sizes}"
    return None


def e5m2_refusal(model: Model) -> str | None:
    """Return why a checkpoint whose FP8 weights are E5M2 cannot be served."""
    if "e5m2" not in str(model.quantization.get("fmt")).lower():
        return None
    return (
        "The config's fmt says that the weights are E5M2. Neither engine reads that field: they "
        "convert the weights to E4M3, which cannot hold values over 448."
    )
