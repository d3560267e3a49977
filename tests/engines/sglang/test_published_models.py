"""What the launcher does, before any weights load, for models of real size."""

import re

import pytest

from sm12x_plugin.engines.sglang import compat
from tests.engines.processes import MEMORY
from tests.engines.sglang.conftest import on_card
from tests.formats import CHANGES
from tests.support import real_sizes
from tests.support.sglang_launches import Launch, launch_each

OURS = "flashinfer_sparse_mla"
NVFP4_RUNNER = "auto" if compat.ENGINE.is_among(">=1") else "flashinfer_cutlass"
BLOCK = real_sizes.CONFIGS["v3"]["quantization_config"]
E5M2 = BLOCK | dict(fmt="e5m2")
SHARED_IN_16_BITS = CHANGES["compressed-nvfp4"]["quantization_config"] | dict(
    ignore=["lm_head", "re:.*shared_experts.*"]
)
CASES = {
    "v3": ("v3", "--tp-size 8", {}),
    "v3.2": ("v3.2", "--tp-size 8", {}),
    "v3.2-nvfp4": ("v3.2-nvfp4", "--tp-size 8", {}),
    "trtllm asked for": ("v3.2", "--tp-size 8 --dsa-decode-backend trtllm", {}),
    "bf16 cache": ("v3.2", "--tp-size 8 --kv-cache-dtype bfloat16", {}),
    "dense attention": (
        "v3.2",
        "--tp-size 8 --attention-backend flashinfer --kv-cache-dtype bfloat16",
        {},
    ),
    "pooled keys": ("v3.2", "--tp-size 8", dict(index_kpool=4)),
    "e5m2": ("v3", "--tp-size 8", dict(quantization_config=E5M2)),
    "16-bit shared expert": ("v3", "--tp-size 8", dict(quantization_config=SHARED_IN_16_BITS)),
    "other latent": ("v3.2", "--tp-size 8", dict(kv_lora_rank=256)),
    "narrow nvfp4": ("v3.2-nvfp4", "--tp-size 8", dict(moe_intermediate_size=768)),
    "narrow nvfp4, ep": ("v3.2-nvfp4", "--tp-size 8 --ep-size 8", dict(moe_intermediate_size=768)),
    "narrow nvfp4, no kernels": (
        "v3.2-nvfp4",
        "--tp-size 8 --enable-symm-mem",
        dict(moe_intermediate_size=768),
    ),
    "v4 on eight": ("v4-flash", "--tp-size 8", {}),
    "v4, triton, lora": (
        "v4-flash",
        "--tp-size 8 --moe-runner-backend triton --enable-lora --max-lora-rank 8 "
        "--lora-target-modules all",
        {},
    ),
    "v4.1 on two": ("v4.1-flash", "--tp-size 2", {}),
    "v4.1 on four": ("v4.1-flash", "--tp-size 4", {}),
    "v4.1 on four, ep": ("v4.1-flash", "--tp-size 4 --ep-size 4", {}),
    "v4.1, symmetric memory": ("v4.1-flash", "--tp-size 4 --enable-symm-mem", {}),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    launches = {}
    for case, (name, flags, changes) in CASES.items():
        folder = real_sizes.write_model(tmp_path_factory.mktemp("model"), name, **changes)
        launches[case] = Launch(folder, f"{flags} --plugin sm12x")
        if case == "v3.2":
            launches[f"{case}, stock"] = Launch(folder, flags)
    machine = dict(FAKE_MEMORY=str(MEMORY["12.0"]), FAKE_DEEP_GEMM="capable")
    return on_card("12.0", launch_each, launches, **machine)


def setting(outcome, name):
    assert outcome.error is None
    return outcome.arguments[name].strip("'")


def test_sparse_attention_moves_to_the_backend_for_the_card(outcomes):
    for field in ("dsa_prefill_backend", "dsa_decode_backend"):
        assert setting(outcomes["v3.2, stock"], field) == "trtllm"
        assert setting(outcomes["v3.2"], field) == setting(outcomes["v3.2-nvfp4"], field) == OURS
        assert setting(outcomes["v4 on eight"], field) == "None"


def test_a_user_who_chose_dense_attention_is_not_refused(outcomes):
    assert setting(outcomes["dense attention"], "attention_backend") == "flashinfer"


def test_a_16_bit_shared_expert_is_not_fused_into_quantized_ones(outcomes):
    assert setting(outcomes["16-bit shared expert"], "disable_shared_experts_fusion") == "True"
    assert setting(outcomes["v3"], "disable_shared_experts_fusion") == "False"


def test_the_scheduler_then_accepts_that_backend(scheduler, monkeypatch):
    import torch
    from sglang.kernels.ops.attention import flash_mla_sm120

    def accepts(cache=torch.float8_e4m3fn):
        return flash_mla_sm120._validate_flashinfer_sparse_mla_backend(
            model_arch="DeepseekV32ForCausalLM",
            device_sm_major=12,
            kv_cache_dtype=cache,
            prefill_impl=OURS,
            decode_impl=OURS,
        )

    with pytest.raises(ValueError, match="only GLM"):
        accepts()
    monkeypatch.setenv("SM12X_PLUGIN", "1")
    assert accepts()
    with pytest.raises(ValueError, match="FP8 KV cache"):
        accepts(torch.bfloat16)


@pytest.mark.parametrize(
    ("case", "runner"),
    [
        ("v4.1 on two", "flashinfer_mxfp4"),
        ("v4.1 on four", "triton"),
        ("v4.1 on four, ep", "flashinfer_mxfp4"),
        ("narrow nvfp4", NVFP4_RUNNER),
        ("narrow nvfp4, ep", NVFP4_RUNNER),
    ],
)
def test_experts_leave_a_runner_only_if_it_rejects_their_shards(outcomes, case, runner):
    assert setting(outcomes[case], "moe_runner_backend") == runner


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("trtllm asked for", f"trtllm cannot run on sm_12x. Use --dsa-decode-backend {OURS}"),
        ("bf16 cache", "Use --kv-cache-dtype fp8_e4m3"),
        ("other latent", r"does not take a latent of 256 \+ 64"),
        ("pooled keys", "an index_kpool of 4"),
        ("e5m2", "E5M2.*Use a checkpoint in E4M3"),
        (
            "narrow nvfp4, no kernels",
            "multiples of 64, and a rank's are 7168 x 96. Use --ep-size 8",
        ),
        ("v4, triton, lora", "--enable-lora. Use --moe-runner-backend auto"),
        ("v4.1, symmetric memory", "a rank's are 5120 x 576. Use --ep-size 4"),
    ],
)
def test_what_cannot_start_is_refused_with_the_remedy(outcomes, case, message):
    assert re.search(f"ValueError: sm12x: .*{message}", outcomes[case].error)
