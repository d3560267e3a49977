"""Each fault is there without the plugin and gone with it, and nothing else changes."""

import re

import flashinfer
import pytest
import torch
from vllm import __version_tuple__ as VERSION
from vllm.model_executor.kernels import linear

from sm12x_plugin.engines.vllm import compat, gates
from sm12x_plugin.policy import gates as table
from tests.engines.vllm.conftest import on_card
from tests.engines.vllm.gate_probe import probe
from tests.support.tiers import tiered

TRTLLM, CUDNN = "FlashInferTrtllmNvFp4LinearKernel", "FlashInferCudnnNvFp4LinearKernel"
FBGEMM, MXFP4 = "FbgemmNvFp4LinearKernel", "FlashInferMxFp4LinearKernel"
CUTLASS, B12X = "FlashInferCutlassNvFp4LinearKernel", "FlashInferB12xNvFp4LinearKernel"
NVFP4_IS_UNGATED = VERSION < (0, 35)

# What cannot run on each card.
IMPOSSIBLE = {
    **dict.fromkeys(["7.5", "8.0", "8.9", "9.0"], (TRTLLM, CUDNN, FBGEMM, MXFP4, CUTLASS, B12X)),
    "10.0": (B12X,),
    "11.0": (TRTLLM, MXFP4, B12X),
    **dict.fromkeys(["12.0", "12.1"], (TRTLLM, MXFP4)),
}
FORCING = {
    ("nvfp4", "flashinfer_trtllm"): TRTLLM,
    ("nvfp4", "flashinfer_cudnn"): CUDNN,
    ("nvfp4", "fbgemm"): FBGEMM,
    ("nvfp4", "flashinfer_cutlass"): CUTLASS,
    ("nvfp4", "flashinfer_b12x"): B12X,
    ("mxfp4", "flashinfer_cutlass"): MXFP4,
}


@pytest.mark.parametrize("card", tiered(IMPOSSIBLE, ["12.0"]))
def test_on_each_card(card):
    """One test for the three, as a card's process takes seconds to start."""
    findings = on_card(card, probe)
    stock, gated = findings[False], findings[True]
    check_selection(card, stock, gated)
    check_audit(card, stock["audit"], gated["audit"])
    if card.startswith("12"):
        assert "cublas" in stock["fp8"] and gated["fp8"] == ["cutlass_sm12x"]
    else:
        assert gated["fp8"] == stock["fp8"]


def check_selection(card, stock, gated):
    for format in ("nvfp4", "mxfp4"):
        for backend, before in stock[format].items():
            after, forced = gated[format][backend], FORCING.get((format, backend))
            if forced in IMPOSSIBLE[card]:
                ungated = NVFP4_IS_UNGATED and forced in (TRTLLM, CUDNN, FBGEMM)
                assert (before == forced) is (ungated or (forced == MXFP4 and float(card) > 10))
                assert after.startswith("error: ValueError")
                assert all(
                    part in after for part in ("no known name", card, forced, "needs one of 1")
                )
                remedies = re.findall(r"--linear-backend (\w+)", after)
                assert remedies and not any("error" in gated[format][flag] for flag in remedies)
            elif before in IMPOSSIBLE[card]:
                assert (before, after) == (MXFP4, "MarlinMxFp4LinearKernel")
            else:
                assert after == before and (forced is None or after == forced)
    assert (stock["mxfp4"]["auto"] == MXFP4) is (float(card) >= 10)


def check_audit(card, stock, gated):
    """No FlashInfer kernel in the registries accepts a card that FlashInfer does not support."""
    assert all(gated.values()), gated
    assert set(gated) == {name for name, works in stock.items() if works}
    faults = {TRTLLM, CUDNN} if NVFP4_IS_UNGATED else set()
    faults |= {MXFP4} if float(card) > 10 else set()
    assert {name for name, works in stock.items() if not works} == faults & set(IMPOSSIBLE[card])


def test_the_table_agrees_with_flashinfer():
    kernels = [k for k in vars(table).values() if isinstance(k, table.Gate) and k.fp4_backend]
    assert len(kernels) == 6
    for kernel in kernels:
        for card in (*IMPOSSIBLE, "10.3"):
            capability = tuple(map(int, card.split(".")))
            # FlashInfer 0.7.0 has no CuTe DSL GEMM for sm_12x yet.
            if kernel is table.CUTE_DSL_NVFP4_GEMM and flashinfer.__version__.startswith("0.7.0"):
                continue
            assert kernel.runs_on(capability) == (capability in kernel.capabilities)


def test_flashinfer_has_the_last_word(monkeypatch):
    monkeypatch.setattr(flashinfer.mm_fp4, "is_backend_supported", lambda name, cc: cc == 120)
    assert table.TRTLLM_FP4_GEMM.runs_on((12, 0)) and not table.TRTLLM_FP4_GEMM.runs_on((10, 0))


def test_an_explicit_capability_is_honoured(enabled):
    kernel = linear.FlashInferMxFp4LinearKernel
    assert [kernel.is_supported(cc)[0] for cc in (None, 100, 120)] == [False, True, False]
    assert kernel.is_supported(compute_capability=103) == (True, None)
    if NVFP4_IS_UNGATED:
        kernel = linear.FlashInferCudnnNvFp4LinearKernel
        assert [kernel.is_supported(cc)[0] for cc in (None, 89, 121)] == [True, False, True]


def test_a_worker_goes_by_its_own_card_and_not_the_first(enabled, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=None: (10, 0))
    assert linear.FlashInferMxFp4LinearKernel.is_supported()[0]


def test_the_nvfp4_gates_retire_in_0_35():
    for hook in (hook for feature in gates.FEATURES for hook in feature.hooks):
        if "Cutlass" in hook.target:
            assert hook.still_needed() is compat.ENGINE.is_among("<0.36")
            continue
        assert hook.still_needed() is ("NvFp4" not in hook.target or NVFP4_IS_UNGATED)


def test_without_flashinfer_its_gate_is_not_missed(monkeypatch):
    monkeypatch.setattr(gates, "package_folder", lambda name: None)
    assert not gates.CUBLAS.hooks[0].still_needed() and gates.CUBLAS.why_off() is None
