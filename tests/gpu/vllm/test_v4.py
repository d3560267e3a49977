"""A small DeepSeek-V4 and V4.1, against a run in higher precision."""

import contextlib
import json
import statistics

import pytest

from tests.gpu import v4
from tests.gpu.judge import MOST_ERROR, Judge
from tests.gpu.serving import NEW_TOKENS, ON_OUR_BLOCK, distance, running
from tests.gpu.vllm.server import Vllm, two_ranks
from tests.support.v4_checkpoint import write_v4_checkpoint, write_v41_checkpoint

ON = "--plugin", "sm12x"
ON_OUR_EXPERTS = "MXFP4 MoE .* runs on the plugin's kernels"
ON_OUR_ATTENTION = "attention .*ratio 4. runs on the plugin's kernels"
FLAGS = "--kv-cache-dtype", "fp8", "--tokenizer-mode", "hf"
FLAGS += ("--kernel-config.enable_jit_warmup=false",)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name, model, *flags, **variables):
            log = tmp_path / f"{name}.log"
            server = Vllm(model, log, *FLAGS, *flags, deep_gemm=True, **variables)
            return stack.enter_context(contextlib.closing(server))

        yield start


@pytest.mark.parametrize(("drafter", "tokens"), [(None, 0), ("mtp", 2), ("dspark", 5)])
def test_v4_is_as_close_to_float32_as_on_stock(drafter, tokens, start, tmp_path):
    model = write_v4_checkpoint(tmp_path, drafter=drafter)
    drafting = json.dumps({"method": drafter, "num_speculative_tokens": tokens})
    flags = ("--speculative-config", drafting) if drafter else ()
    servers = {
        "stock": start("stock", model, *flags),
        "ours": start("ours", model, *flags, *ON, **v4.ALL_OURS),
    }
    assert max(v4.in_float32(model).ratios_to_stock(servers)("ours")) <= MOST_ERROR
    assert_long_prompts_decode_as_they_prefill(servers["ours"])
    assert bool(servers["ours"].count_of("draft")) is bool(drafter)
    servers["ours"].assert_log_shows(
        ON_OUR_EXPERTS, ON_OUR_BLOCK, ON_OUR_ATTENTION, "mHC .* runs on"
    )


def test_v4_is_as_close_on_two_ranks(tmp_path):
    model, options = write_v4_checkpoint(tmp_path), dict(deep_gemm=True, **v4.ALL_OURS)
    groups = {
        "stock": [Vllm(model, tmp_path / "stock.log", *FLAGS, deep_gemm=True)],
        "ours": two_ranks(model, tmp_path / "ours.log", *FLAGS, *ON, **options),
    }
    with running(groups) as servers:
        assert max(v4.in_float32(model).ratios_to_stock(servers)("ours")) <= MOST_ERROR
        servers["ours"].assert_log_shows(
            ON_OUR_EXPERTS, ON_OUR_BLOCK, ON_OUR_ATTENTION, "mHC .* runs on"
        )


def test_v41_is_as_close_to_16_bit_activations_as_stocks_fp8_kernels(start, tmp_path):
    """Transformers has no V4.1. On Hopper, stock rounds activations only for FP8 blocks."""
    model = write_v41_checkpoint(tmp_path / "mx")
    blocks = write_v41_checkpoint(tmp_path / "blocks", as_blocks=True)
    flags = "--language-model-only", "--attention-backend", "FLASHMLA_SPARSE_DSV41"
    exact = start("exact", model, *flags, "--moe-backend", "marlin", "--linear-backend", "marlin")
    servers = {
        "stock": start("stock", blocks, *flags),
        "ours": start("ours", model, *flags, *ON, **v4.ALL_OURS),
    }
    exact.wait_until_ready()
    ratios = Judge(v4.texts(), exact.prompt_scores).ratios_to_stock(servers)
    assert max(ratios("ours")) <= MOST_ERROR
    servers["ours"].assert_log_shows(ON_OUR_EXPERTS, ON_OUR_BLOCK, "MXFP8 linear .* runs on the")
    servers["ours"].assert_log_shows("attention .*V4.1, ratio 2. runs on the plugin's kernels")


def assert_long_prompts_decode_as_they_prefill(server):
    # The last is long enough for the indexer to drop some of the compressed keys.
    prompts = v4.texts([3, 140, 600, 3000])
    decoded = server.generate(prompts)
    assert [len(text) for text in decoded] == [NEW_TOKENS] * len(prompts)
    # Unrelated log-probabilities would differ by more than their spread.
    spread = statistics.stdev(value for text in decoded for _, value in text)
    assert distance(decoded, server.score(prompts, decoded)) < spread / 4
