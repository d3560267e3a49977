"""With the machine's CUDA toolkit hidden, what `pip install vllm` brought compiles for sm_120."""

import os
import subprocess
from pathlib import Path

import pytest
import triton

from sm12x_plugin.engines.vllm import compat
from tests.engines.vllm.conftest import on_card
from tests.engines.vllm.pip_toolkit import build_both


# With an unpinned compiler, the plugin asks for the right one instead.
@pytest.mark.skipif(compat.ENGINE.is_among("<0.36"), reason="it may not pin the compiler's wheel")
@pytest.mark.newest
@pytest.mark.exhaustive  # It takes a minute, and what it tries changes with the release.
def test_deep_gemm_and_flashinfer_build_with_pips_toolkit(tmp_path):
    (tmp_path / "bin").mkdir()
    for folder in reversed(os.get_exec_path()):
        for program in Path(folder).glob("*"):
            if program.name not in ("nvcc", "ptxas", "ninja"):
                (link := tmp_path / "bin" / program.name).unlink(missing_ok=True)
                link.symlink_to(program)
    offered, *built = on_card(
        "12.0",
        build_both,
        tmp_path,
        PATH=str(tmp_path / "bin"),
        CUDA_PATH="",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        VLLM_HAS_FLASHINFER_CUBIN="0",
        FLASHINFER_CUDA_ARCH_LIST="12.0",
        FLASHINFER_WORKSPACE_BASE=str(tmp_path),
    )
    assert offered == (True, True)
    for file, kernel in zip(built, ("sm120_fp8_mqa_logits", "PackBitsKernel"), strict=True):
        command = [triton.knobs.nvidia.cuobjdump.path, "--list-text", file]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert any(kernel in line and "sm_120" in line for line in listing.splitlines()), listing
