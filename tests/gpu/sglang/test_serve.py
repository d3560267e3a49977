"""`sglang serve --plugin sm12x` beside stock SGLang, over HTTP and with CUDA graphs on."""

import contextlib
import re

import pytest
import torch

from tests.gpu import int8, raced, trained, v4
from tests.gpu.judge import MOST_ERROR
from tests.gpu.serving import ON_OUR_BLOCK, assert_servers_agree, running
from tests.gpu.sglang.server import Sglang, two_ranks
from tests.support.checkpoints import write_checkpoint
from tests.support.v4_checkpoint import write_v4_checkpoint

# What SGLang sets for DeepSeek-V4 on that card.
AS_ON_SM120 = dict(
    OPT_USE_TILELANG_INDEXER="1",
    FP8_PAGED_MQA_LOGITS_TORCH="1",
    OPT_FP8_WO_A_GEMM="0",
    OPT_USE_TOPK_V2="0",
    # On sm_120 the fused hyper-connections run without this. On Hopper they need it.
    OPT_USE_TILELANG_MHC_PRE="1",
    OPT_DEEPGEMM_HC_PRENORM="0",
)
DRAFTING = {
    None: "",
    "mtp": "--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 3",
    "dspark": "--speculative-algorithm DSPARK",
}


def assert_as_close_to_float32_as_stock(model, root, format, stock_flags=(), **variables):
    faulty = trained.with_a_fault(model, root / "faulty")
    servers = {
        "stock": Sglang(model, root / "stock.log", *stock_flags),
        "ours": Sglang(model, root / "ours.log", "--plugin", "sm12x", **variables),
        "faulty": Sglang(faulty, root / "faulty.log", "--plugin", "sm12x", **variables),
    }
    with contextlib.ExitStack() as stack:
        for server in servers.values():
            stack.callback(server.close)
        ratios = trained.judge(model).ratios_to_stock(servers)
        assert max(ratios("ours")) <= MOST_ERROR < min(ratios("faulty"))
    log = servers["ours"].log.read_text()
    for op in ("MoE", "linear"):
        assert re.search(f"{format} .*{op} .* runs on the plugin's kernels", log)
    assert not re.search("SELF-CHECK FAILED|sm12x: SGLang's|feature is off", log)
    assert "sm12x:" not in servers["stock"].log.read_text()


def test_a_trained_model_is_as_close_to_float32_as_on_stock(trained_model, tmp_path):
    assert_as_close_to_float32_as_stock(trained_model, tmp_path, "FP8")


def test_the_moe_block_is_as_close_on_one_rank_and_on_two(trained_model, tmp_path):
    """By default, SGLang serves V3's shared expert as a routed one, and there is no block."""
    flags = "--disable-shared-experts-fusion", "--plugin", "sm12x"
    groups = {
        "stock": [Sglang(trained_model, tmp_path / "stock.log")],
        "one rank": [Sglang(trained_model, tmp_path / "one.log", *flags)],
        "tensor parallel": two_ranks(trained_model, tmp_path / "tp.log", *flags),
        "expert parallel": two_ranks(trained_model, tmp_path / "ep.log", *flags, "--ep-size", "2"),
    }
    with running(groups) as servers:
        ratios = trained.judge(trained_model).ratios_to_stock(servers)
        for name in list(servers)[1:]:
            assert max(ratios(name)) <= MOST_ERROR
            assert re.search(ON_OUR_BLOCK, servers[name].log.read_text())


def test_in_nvfp4_it_is_as_close_to_float32_as_on_marlin(trained_model, tmp_path):
    model = trained.in_nvfp4(trained_model, tmp_path / "nvfp4")
    marlin = "--moe-runner-backend", "marlin", "--fp4-gemm-backend", "marlin"
    ours = trained.WITH_16_BIT_ACTIVATIONS
    assert_as_close_to_float32_as_stock(model, tmp_path, "NVFP4", marlin, **ours)


def test_a_race_and_a_handover_change_no_accuracy(trained_model, tmp_path):
    raced.assert_both_are_as_close_as_stock(Sglang, trained_model, tmp_path)


def test_two_ranks_reach_one_verdict(trained_model, tmp_path):
    raced.assert_two_ranks_reach_one_verdict(two_ranks, trained_model, tmp_path)


def test_mxfp4_experts_agree_with_stock_on_the_same_values_in_fp8(tmp_path, monkeypatch):
    # Any change in the dense layers alone moves this random model as far as the yardstick.
    monkeypatch.setenv("SM12X_OPS", "moe")
    twin = write_checkpoint(tmp_path / "fp8", "block", "mxfp4 in fp8")
    model = write_checkpoint(tmp_path / "fp4", "block", "mxfp4", "weight_scale_inv")
    # Fused, the shared expert would be requantized to MXFP4.
    apart = "--disable-shared-experts-fusion"
    stock = Sglang(twin, tmp_path / "stock.log", apart)
    ours = Sglang(model, tmp_path / "ours.log", apart, "--plugin", "sm12x")
    assert_servers_agree(stock, ours)
    log = ours.log.read_text()
    assert re.search("MXFP4 MoE .* runs on the plugin's kernels", log)
    assert not re.search("SELF-CHECK FAILED|own kernel runs this (MX )?MoE|feature is off", log)


def test_an_int8_all_reduce_costs_little_accuracy(trained_model, tmp_path):
    int8.assert_it_is_nearly_as_close(two_ranks, trained_model, tmp_path)


@pytest.mark.parametrize(("drafter", "ranks"), [*((each, 1) for each in DRAFTING), (None, 2)])
def test_deepseek_v4_is_as_close_to_float32_as_on_stock(drafter, ranks, tmp_path, monkeypatch):
    if torch.cuda.get_device_capability() == (9, 0):
        for name, value in AS_ON_SM120.items():
            monkeypatch.setenv(f"SGLANG_{name}", value)
    # Its FlashMLA takes no fewer heads, and its DSpark no fewer layers.
    model = write_v4_checkpoint(tmp_path, 64, drafter, layers=4 if drafter == "dspark" else 3)
    flags = "--attention-backend", "dsv4", *DRAFTING[drafter].split()
    ours = model, tmp_path / "ours.log", *flags, "--plugin", "sm12x"
    groups = {
        "stock": [Sglang(model, tmp_path / "stock.log", *flags, "--moe-runner-backend", "marlin")],
        "ours": two_ranks(*ours, **v4.ALL_OURS) if ranks == 2 else [Sglang(*ours, **v4.ALL_OURS)],
    }
    with running(groups) as servers:
        assert max(v4.in_float32(model).ratios_to_stock(servers)("ours")) <= MOST_ERROR
        reply = servers["ours"].ask("/generate", {"input_ids": [2, 3, 4]})
        assert bool(reply["meta_info"].get("spec_verify_ct")) is bool(drafter)
    log = servers["ours"].log.read_text()
    for op in ("MXFP4 MoE", "linear", "mHC", "MoE block"):
        assert re.search(f"{op} .* runs on the plugin's", log), op
