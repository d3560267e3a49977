"""Each patch applies to its release, does without the plugin what the gate does, and retires it."""

import pytest

from tests.engines.processes import patched_copy, patches_for
from tests.engines.vllm.conftest import on_card
from tests.engines.vllm.gate_probe import probe

PATCHES = patches_for("vllm")


def nvfp4_capability(on):
    stock, needed = on("12.0")
    assert "sm_10x only" in stock["nvfp4"]["flashinfer_trtllm"]
    assert stock["nvfp4"]["flashinfer_cudnn"] == "FlashInferCudnnNvFp4LinearKernel"
    assert [state for name, state in needed.items() if "NvFp4" in name] == [False] * 3
    stock, _ = on("8.9")
    assert all(
        "FP4 tensor cores" in stock["nvfp4"][name] for name in ("flashinfer_cudnn", "fbgemm")
    )


def mxfp4_sm10x_only(on):
    stock, needed = on("12.0")
    assert stock["mxfp4"]["auto"] == "MarlinMxFp4LinearKernel"
    assert not needed["FlashInferMxFp4LinearKernel.is_supported"]
    assert on("10.0")[0]["mxfp4"]["auto"] == "FlashInferMxFp4LinearKernel"


def fp8_gemm_cutlass_on_sm12x(on):
    stock, needed = on("12.0")
    assert stock["fp8"] == ["cutlass_sm12x"] and not needed["bmm_fp8"]


@pytest.mark.exhaustive  # A patch and its release change together.
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_applies_and_has_its_effect(name, tmp_path):
    copy = patched_copy("vllm", PATCHES[name], tmp_path)

    def on(card):
        findings = on_card(card, probe, first_on_path=copy)
        return findings[False], findings["needed"]

    globals()[name.replace("-", "_")](on)
