"""Compiles for sm_120 as vLLM's libraries do, once `--plugin sm12x` has been parsed."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

from tests.engines.vllm.gate_probe import fake_torch_card
from tests.formats import write_format

# The indexer's kernel, as DeepSeek-V3.2 has it.
_DEEP_GEMM_KERNEL = """
#include <deep_gemm/impls/sm120_fp8_mqa_logits.cuh>
auto kernel = &deep_gemm::sm120_fp8_mqa_logits<64, 128, false, 2, 128, 2, 3, 188, 128, 256, float>;
"""
_DEEP_GEMM_FLAGS = "-std=c++20 --expt-relaxed-constexpr --expt-extended-lambda -O3 -cubin"


def build_both(folder):
    """Whether vLLM offers each of the two, and the files that were built."""
    os.environ["CUDA_HOME"] = str(folder / "no toolkit")  # As vLLM is imported, it finds none.
    import vllm
    from vllm.utils import deep_gemm, flashinfer

    from sm12x_plugin.core import toolkit

    toolkit._DEFAULT_HOME = Path(os.environ.pop("CUDA_HOME"))
    assert not flashinfer.has_flashinfer()
    fake_torch_card()
    from sm12x_plugin.doctor.dry_run import vllm as dry_run
    from sm12x_plugin.doctor.dry_run.outcome import Outcome, Request

    request = Request((str(write_format(folder, "block")), "--plugin", "sm12x"))
    dry_run._configure(SimpleNamespace(outcome=Outcome()), request)
    nvcc = Path(deep_gemm._deep_gemm_nvcc_path())
    assert nvcc.resolve().is_relative_to(Path(vllm.__file__).resolve().parents[1])

    # DeepGEMM's own driver for nvcc starts only beside a card.
    (folder / "kernel.cu").write_text(_DEEP_GEMM_KERNEL)
    headers = Path(vllm.__file__).parent / "third_party/deep_gemm/include"
    command = [nvcc, *_DEEP_GEMM_FLAGS.split(), "--gpu-architecture=sm_120a", f"-I{headers}"]
    cubin = folder / "kernel.cubin"
    subprocess.run([*command, folder / "kernel.cu", "-o", cubin], check=True)

    from flashinfer.jit.quantization import gen_quantization_module

    # Where the driver would have put its library.
    os.environ["LIBRARY_PATH"] = str(Path(os.environ["FAKE_LIBCUDA"]).parent)
    module = gen_quantization_module()
    module.build(False)
    offered = deep_gemm.is_deep_gemm_supported(), flashinfer.has_flashinfer()
    return offered, cubin, module.get_library_path()
