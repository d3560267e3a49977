"""The gates and the wo_a switch, in SGLang's own argument resolution."""

import re
from importlib import metadata

import pytest
import torch
from packaging.version import Version

from sm12x_plugin.engines.sglang import compat
from tests.engines.processes import MEMORY
from tests.engines.sglang.conftest import on_card
from tests.formats import write_format, write_wo_a
from tests.support.checkpoints import write_config
from tests.support.sglang_launches import WO_A, Launch, launch_each
from tests.support.tiers import tiered

ON = "--plugin sm12x"
MACHINES = {
    "12.0": dict(FAKE_DEEP_GEMM="capable"),
    "12.1": dict(FAKE_DEEP_GEMM="old", FAKE_MEMORY=str(MEMORY["12.1"])),
    "8.9": dict(FAKE_DEEP_GEMM=""),
    "10.0": dict(FAKE_DEEP_GEMM="capable"),
}
CARDS = tiered(MACHINES, always=("12.0", "12.1", "8.9"))
LLAMA = dict(model_type="llama", architectures=["LlamaForCausalLM"], n_routed_experts=None)
GPT_OSS = dict(
    model_type="gpt_oss",
    architectures=["GptOssForCausalLM"],
    quantization_config={"quant_method": "mxfp4"},
)
FORCED = [
    *(
        f"--fp4-gemm-backend flashinfer_{name}"
        for name in ("trtllm", "cudnn", "cutlass", "cutedsl")
    ),
    "--fp4-gemm-backend marlin",
    *(f"--moe-runner-backend flashinfer_{name}" for name in ("trtllm", "trtllm_routed", "cutlass")),
    "--moe-runner-backend marlin",
]
MX_CASES = {
    "mxfp8 on triton": "--quantization mxfp8 --moe-runner-backend triton",
    "mxfp8 on cutlass": "--moe-runner-backend cutlass",
    "mxfp8, deterministic": "--enable-deterministic-inference --attention-backend triton",
}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    names = ["block", "channel", "mxfp8", "modelopt-nvfp4", "v4-flash", "v4-nvfp4"]
    folders = {name: write_format(root, name) for name in names}
    for name, dtype in {"fp8 wo_a": torch.float8_e4m3fn, "bf16 wo_a": torch.bfloat16}.items():
        folders[name] = write_wo_a(write_format(root / name, "v4-flash"), dtype)
    folders["dense"] = write_format(root / "dense", "mxfp8", **LLAMA)
    cases = {name: Launch(folder, "") for name, folder in folders.items()}
    cases |= {flags: Launch(folders["modelopt-nvfp4"], flags) for flags in FORCED}
    cases["fp8 on trtllm"] = Launch(folders["block"], "--moe-runner-backend flashinfer_trtllm")
    for name in ("mxfp8", "dense"):
        cases[f"{name} by flag"] = Launch(folders[name], "--quantization mxfp8")
    for value in "01":
        cases[f"explicit {value}"] = Launch(folders["fp8 wo_a"], "", ((WO_A, value),))
        both = (WO_A, value), ("SM12X_OPS", "moe")
        cases[f"explicit {value}, moe only"] = Launch(folders["fp8 wo_a"], "", both)
    for name, flags in MX_CASES.items():
        cases[name] = Launch(folders["mxfp8"], flags)
    cases["mxfp8 online"] = Launch(write_config(root / "bf16", None), "--quantization mxfp8")
    asked = (("SM12X_PREFER", "moe,linear"),)
    cases["v4, ours asked for"] = Launch(folders["v4-flash"], "", asked)
    cases["v4, marlin asked for"] = Launch(
        folders["v4-flash"], "--moe-runner-backend marlin", asked
    )
    gpt_oss = write_config(root / "gpt-oss", None, **GPT_OSS)
    cases["gpt-oss, ours asked for"] = Launch(gpt_oss, "", asked)
    forced = (*asked, ("SM12X_FORCE", "1"))
    cases["nvfp4, ours forced"] = Launch(folders["v4-nvfp4"], "", forced)
    cases["own memory"] = Launch(
        folders["block"], "--mem-fraction-static 0.9", (("MAX_JOBS", "9"),)
    )
    cases["moe only"] = Launch(folders["fp8 wo_a"], "", (("SM12X_OPS", "moe"),))
    return {
        (name, enabled): case._replace(flags=f"{case.flags} {ON}") if enabled else case
        for name, case in cases.items()
        for enabled in (False, True)
    }


@pytest.fixture(scope="module")
def on(launches):
    """A card's outcomes, by case and by whether the plugin is enabled."""
    outcomes = {}

    def outcomes_on(card):
        if card not in outcomes:
            outcomes[card] = on_card(card, launch_each, launches, **MACHINES[card])
        return outcomes[card]

    return outcomes_on


def on_our_kernel(*case):
    """The oldest releases call DeepGEMM for wo_a inline, so the plugin cannot serve it there."""
    return pytest.param(*case, marks=pytest.mark.newest)


def without_a_sparks_defaults(outcome):
    log = [line for line in outcome.log if not re.search(r"shares? this \S+ memory", line)]
    return outcome._replace(arguments=outcome.arguments | {"mem_fraction_static": None}, log=log)


def runner(outcome):
    assert outcome.error is None
    return outcome.arguments["moe_runner_backend"].strip("'")


@pytest.mark.parametrize("card", CARDS)
def test_not_enabled_the_plugin_says_and_refuses_nothing(on, card):
    stock = [outcome for (_, enabled), outcome in on(card).items() if not enabled]
    assert not any(outcome.log or "sm12x" in (outcome.error or "") for outcome in stock)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "model",
    ["block", "channel", pytest.param("modelopt-nvfp4", marks=pytest.mark.newest), "dense by flag"],
)
def test_what_was_right_does_not_change(on, card, model):
    stock, ours = on(card)[model, False], on(card)[model, True]
    if card == "12.1":
        stock, ours = map(without_a_sparks_defaults, (stock, ours))
    assert stock.error is None and ours[:4] == stock[:4]
    assert ["is enabled" in line for line in ours.log] == [True]


def test_a_spark_keeps_memory_for_its_system_unless_the_user_has_said_how_much(on):
    def memory(card, case, enabled):
        outcome = on(card)[case, enabled]
        return float(outcome.arguments["mem_fraction_static"]), outcome.jobs

    assert memory("12.1", "block", False)[0] > 0.85
    assert memory("12.1", "block", True) == (0.85, "2")
    assert memory("12.1", "own memory", True) == (0.9, "9")
    assert memory("12.0", "block", True) == memory("12.0", "block", False)


@pytest.mark.parametrize("card", ["12.0", "10.0"])
def test_nvfp4_experts_never_move_to_the_runner_of_our_mx_kernels(on, card):
    assert runner(on(card)["nvfp4, ours forced", True]) == runner(on(card)["v4-nvfp4", True])


@pytest.mark.parametrize(
    ("card", "refused"),
    [
        ("12.0", "trtllm"),
        ("12.1", "trtllm"),
        ("8.9", "trtllm|gemm-backend flash"),
        pytest.param("10.0", "^$", marks=pytest.mark.exhaustive),
    ],
)
def test_a_backend_that_the_card_cannot_run_is_refused_naming_one_that_works(on, card, refused):
    outcomes = on(card)
    for flags in FORCED:
        stock, ours = outcomes[flags, False], outcomes[flags, True]
        assert stock.error is None
        # Up to 0.7.0, FlashInfer has no CuTe DSL GEMM for sm_12x.
        too_old = Version(metadata.version("flashinfer-python")).release <= (0, 7, 0)
        if too_old and "cutedsl" in flags and card.startswith("12"):
            assert "cannot run on capability 12" in ours.error
            continue
        if not re.search(refused, flags):
            if card.startswith("12") and "moe-runner" not in flags and compat.ENGINE.is_among("<1"):
                # There the experts leave their default too, as the next test has it.
                field = "fp4_gemm_runner_backend"
                assert runner(ours) == "flashinfer_cutlass"
                assert ours.arguments[field] == stock.arguments[field]
                continue
            assert without_a_sparks_defaults(ours)[:4] == without_a_sparks_defaults(stock)[:4]
            continue
        assert all(part in ours.error for part in ("no known name", card, flags, "10.0, 10.3"))
        assert outcomes[re.search(r"Use (.*)\.$", ours.error)[1], True].error is None


def test_modelopts_nvfp4_experts_never_reach_trtllm_on_sm12x(on):
    own_default = "auto" if compat.ENGINE.is_among(">=1") else "flashinfer_cutlass"
    assert runner(on("12.0")["modelopt-nvfp4", True]) == own_default


def test_the_remedy_fits_the_format(on):
    assert on("12.0")["fp8 on trtllm", True].error.endswith("Use --moe-runner-backend triton.")


@pytest.mark.parametrize(
    ("card", "expected"),
    [("12.0", "flashinfer_cutlass"), ("8.9", "marlin"), ("10.0", "flashinfer_trtllm_routed")],
)
def test_the_default_for_hybrid_v4_is_replaced(on, card, expected):
    stock, ours = on(card)["v4-nvfp4", False], on(card)["v4-nvfp4", True]
    assert (runner(stock), runner(ours)) == ("flashinfer_trtllm_routed", expected)
    assert any("replaces SGLang's default" in line for line in ours.log) is (card != "10.0")


@pytest.mark.parametrize("case", ["mxfp8", "mxfp8 by flag", "mxfp8 on triton"])
def test_mxfp8_experts_go_to_the_runner_that_our_kernels_are_behind(on, case):
    assert runner(on("12.0")["mxfp8 by flag", False]) == "flashinfer_trtllm"
    assert runner(on("12.0")[case, True]) in ("auto", "triton")
    assert on("10.0")[case, True][:4] == on("10.0")[case, False][:4]


@pytest.mark.parametrize(
    ("card", "case", "message"),
    [
        ("8.9", "mxfp8", "capability 8.9, not 12.x.*vLLM"),
        ("12.0", "mxfp8 online", "does not store its experts in that format.*vLLM"),
        ("12.0", "mxfp8, deterministic", "--enable-deterministic-inference.*vLLM"),
        ("12.0", "mxfp8 on cutlass", "Use --moe-runner-backend triton"),
    ],
)
def test_mxfp8_experts_that_nothing_can_run_stop_the_launch(on, card, case, message):
    assert on(card)[case, False].error is None
    assert re.search(message, on(card)[case, True].error)


@pytest.mark.parametrize(
    ("card", "case", "stock", "ours"),
    [
        ("12.0", "v4-flash", "flashinfer_mxfp4", "flashinfer_mxfp4"),
        ("12.0", "v4, ours asked for", "flashinfer_mxfp4", "triton"),
        ("12.1", "v4, ours asked for", "flashinfer_mxfp4", "triton"),
        ("12.0", "v4, marlin asked for", "marlin", "marlin"),
        ("12.0", "gpt-oss, ours asked for", "flashinfer_mxfp4", "flashinfer_mxfp4"),
        ("10.0", "v4, ours asked for", "flashinfer_mxfp4", "flashinfer_mxfp4"),
    ],
)
def test_a_native_mx_runner_stays_unless_ours_is_asked_for_and_can_serve(
    on, card, case, stock, ours
):
    assert (runner(on(card)[case, False]), runner(on(card)[case, True])) == (stock, ours)


@pytest.mark.parametrize(
    ("card", "case", "stock", "ours", "why"),
    [
        ("12.0", "fp8 wo_a", False, True, "the checkpoint's wo_a is FP8"),
        ("12.0", "v4-flash", False, True, "the config says"),
        ("12.0", "bf16 wo_a", False, False, "stores wo_a as BF16"),
        ("12.0", "explicit 0", False, False, "your own setting"),
        ("12.0", "explicit 1", True, True, "your own setting"),
        ("12.0", "moe only", False, True, "DeepGEMM can run it"),
        ("12.1", "moe only", False, False, "no sm_12x kernels"),
        ("12.1", "explicit 1, moe only", False, False, "no sm_12x kernels"),
        on_our_kernel("12.1", "fp8 wo_a", False, True, "the plugin's grouped kernel"),
        on_our_kernel("12.1", "explicit 1", False, True, "your own setting"),
        on_our_kernel("12.1", "explicit 0", False, False, "your own setting"),
        on_our_kernel("12.1", "bf16 wo_a", False, False, "stores wo_a as BF16"),
        ("10.0", "bf16 wo_a", True, True, None),
        ("8.9", "fp8 wo_a", False, False, None),
    ],
)
def test_fp8_wo_a(on, card, case, stock, ours, why):
    before, after = on(card)[case, False], on(card)[case, True]
    assert (before.error, after.error, before.wo_a, after.wo_a) == (None, None, stock, ours)
    assert [why in line for line in after.log if WO_A in line] == ([True] if why else [])
    assert after.variables | {WO_A: ""} == before.variables | {WO_A: ""}


def test_wo_a_is_left_at_its_global_default_rather_than_set(on):
    assert WO_A not in on("12.0")["fp8 wo_a", True].variables
