"""What real vLLM does with FP4 and FP8 linear layers, on the fake card of this process."""

import contextlib
import inspect
import os
import re
from unittest import mock

import torch

from tests.engines.processes import or_error, plugin

FORCED = (
    "auto",
    "flashinfer_trtllm",
    "flashinfer_cudnn",
    "flashinfer_cutlass",
    "flashinfer_b12x",
    "fbgemm",
    "marlin",
)


def fake_torch_card():
    """FlashInfer and b12x ask torch about the card, where vLLM asks NVML."""
    capability = tuple(map(int, os.environ["FAKE_CARDS"].split(",")[0].split(".")))
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: capability
    return capability


def probe():
    """Findings without the plugin and with it, and whether each gate is still needed."""
    from vllm.plugins import load_general_plugins

    from sm12x_plugin.engines.vllm import gates

    capability = fake_torch_card()
    load_general_plugins()
    from vllm.model_executor.kernels.linear.nvfp4 import fbgemm

    # An optional binary. Without it the kernel is out for another reason than the one tested.
    fbgemm.has_fbgemm_gpu = lambda: True
    hooks = [hook for feature in gates.FEATURES for hook in feature.hooks]
    findings = {"needed": {hook.target.partition(":")[2]: hook.still_needed() for hook in hooks}}
    for enabled in (False, True):
        with plugin(enabled):
            findings[enabled] = {
                "nvfp4": {backend: or_error(_chosen, "nvfp4", backend) for backend in FORCED},
                "mxfp4": {backend: or_error(_chosen, "mxfp4", backend) for backend in FORCED},
                "audit": _audit(capability),
                "fp8": _fp8_backends(capability) if capability >= (10, 0) else None,
            }
    return findings


def _chosen(format, backend):
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic

    config = VllmConfig(kernel_config=KernelConfig(linear_backend=backend))
    with set_current_vllm_config(config), without_humming_setup():
        if format == "nvfp4":
            return type(linear.init_nvfp4_linear_kernel()).__name__
        return type(linear.init_mxfp4_linear_kernel(kMxfp4Dynamic)).__name__


@contextlib.contextmanager
def without_humming_setup():
    """Humming asks a binary that needs a card how it will treat a layer's activations."""
    from vllm.model_executor.kernels import linear

    with contextlib.ExitStack() as stack:
        for name, kernel in vars(linear).items():
            if re.fullmatch(r"Humming(NvFp4|MxFp[46]|Mxfp8)LinearKernel", name):
                stack.enter_context(
                    mock.patch.object(
                        kernel, "executed_activation_key", create=True, return_value=None
                    )
                )
        yield


def _audit(capability):
    """For each FlashInfer FP4 kernel that accepts the card: whether FlashInfer takes its call."""
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    registries = linear._POSSIBLE_NVFP4_KERNELS, linear._POSSIBLE_MXFP4_KERNELS
    kernels = [kernel for registry in registries for kernel in registry[PlatformEnum.CUDA]]
    return {
        kernel.__name__: _flashinfer_takes(kernel, capability)
        for kernel in kernels
        if kernel.__name__.startswith("FlashInfer") and kernel.is_supported()[0]
    }


def _flashinfer_takes(kernel, capability):
    import flashinfer

    code, number = inspect.getsource(kernel), 10 * capability[0] + capability[1]
    # A kernel that names no backend fails the audit here, until it is taught about it.
    (backend,) = set(re.findall(r'backend="(?!flashinfer)([\w-]+)"', code))
    if "bf16_fp4" in code:
        return flashinfer.mm_bf16_fp4.is_backend_supported(backend, number)
    if not flashinfer.mm_fp4.is_backend_supported(backend, number):
        return False
    if "use_nvfp4=False" in code and capability[0] == 12:
        from flashinfer.gemm.kernels.sm12x_cute.runner import check_requirement

        operands = [None] * 7
        return "requires NVFP4" not in str(or_error(check_requirement, *operands, 32, False, False))
    return True


def _fp8_backends(capability):
    """The backends that FlashInfer would tune among, for the call that vLLM makes."""
    import flashinfer
    from flashinfer.gemm import gemm_base
    from vllm.utils import flashinfer as seam

    def operands(device):
        a, b = (torch.empty(16, 16, dtype=torch.float8_e4m3fn, device=device) for _ in "ab")
        return a, b, torch.empty(1, device=device), torch.empty(1, device=device)

    with torch._subclasses.FakeTensorMode(), mock.patch.object(seam, "bmm_fp8") as op:
        seam.flashinfer_scaled_fp8_mm(*operands("cuda"), torch.bfloat16)
    a, b, *scales = operands("cpu")
    with (
        mock.patch.object(flashinfer.utils, "get_compute_capability", return_value=capability),
        mock.patch.object(gemm_base, "get_compute_capability", return_value=capability),
        mock.patch.object(gemm_base, "CUDNN_AVAILABLE", False),
        mock.patch.object(gemm_base, "_get_stream_cache_buf", create=True),
        mock.patch.object(gemm_base, "fp8_gemm_sm100") as gemm,
    ):
        cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        call = a[None], b[None], *scales, torch.bfloat16, op.call_args.args[-1]
        torch.ops.vllm.bmm_fp8.default.redispatch(cuda, *call)
    return next(argument for argument in gemm.call_args.args if isinstance(argument, list))
