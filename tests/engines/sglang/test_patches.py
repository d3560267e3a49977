"""Each patch applies to its release, and does without the plugin what the hook does."""

import pytest
import torch

from tests.engines.processes import patched_copy, patches_for
from tests.engines.sglang.conftest import on_card
from tests.formats import write_format, write_wo_a
from tests.support.sglang_launches import WO_A, Launch, launch_each
from tests.support.tiers import tiered

PATCHES = patches_for("sglang")


def fp8_wo_a_on_sm120(launch, models):
    fp8 = write_wo_a(write_format(models / "fp8", "v4-flash"), torch.float8_e4m3fn)
    bf16 = write_wo_a(write_format(models / "bf16", "v4-flash"), torch.bfloat16)
    cases = dict(fp8=Launch(fp8, ""), bf16=Launch(bf16, ""), off=Launch(fp8, "", ((WO_A, "0"),)))
    outcomes = launch(cases, FAKE_DEEP_GEMM="capable")
    assert [(o.error, o.wo_a) for o in outcomes.values()] == [
        (None, on) for on in (True, False, False)
    ]
    assert not launch(cases, FAKE_DEEP_GEMM="old")["fp8"].wo_a


def trtllm_backends_on_sm100_only(launch, models):
    flags = ["--fp4-gemm-backend flashinfer_trtllm", "--moe-runner-backend flashinfer_trtllm"]
    cases = {flag: Launch(write_format(models, "modelopt-nvfp4"), flag) for flag in flags}
    outcomes = launch(cases | {"hybrid": Launch(write_format(models, "v4-nvfp4"), "")})
    assert all(f"{flag} runs on SM100 only" in outcomes[flag].error for flag in flags)
    assert outcomes["hybrid"].arguments["moe_runner_backend"] == "'auto'"


@pytest.mark.parametrize("name", tiered(PATCHES, always=list(PATCHES)[-1:]))
def test_a_patch_applies_and_has_its_effect(name, tmp_path):
    copy = patched_copy("sglang", PATCHES[name], tmp_path / "release")

    def launch(cases, **environment):
        return on_card("12.0", launch_each, cases, first_on_path=copy, **environment)

    globals()[name.replace("-", "_")](launch, tmp_path / "models")
