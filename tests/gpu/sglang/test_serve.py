"""`sglang serve --plugin sm12x` beside stock SGLang, over HTTP and with CUDA graphs on.

SM12X_TEST_SGLANG_ARGS adds flags to every server.
"""

import contextlib
import os
import re
import shlex
import sys

from tests.gpu import raced, trained
from tests.gpu.serving import NEW_TOKENS, Server, assert_servers_agree
from tests.support.checkpoints import write_checkpoint


class Sglang(Server):
    def __init__(self, model, log, *flags, **environment):
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, *flags]
        command += shlex.split(
            "--context-length 2048 --max-running-requests 16 --max-total-tokens 32768 "
            "--disable-radix-cache --skip-tokenizer-init "
            + os.environ.get("SM12X_TEST_SGLANG_ARGS", "")
        )
        super().__init__(command, {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"} | environment, log)

    def log_probabilities(self, which, texts, new_tokens, temperature, **options):
        sampling = dict(temperature=temperature, max_new_tokens=new_tokens, ignore_eos=True)
        options |= dict(sampling_params=sampling, return_logprob=True)
        replies = self.post_at_once("/generate", [{"input_ids": t, **options} for t in texts])
        return [[(token, value) for value, token, _ in r["meta_info"][which]] for r in replies]

    def generate(self, prompts):
        return self.log_probabilities("output_token_logprobs", prompts, NEW_TOKENS, 0)

    def sample(self, prompts, count):
        return self.log_probabilities("output_token_logprobs", prompts, count, 1)

    def prompt_scores(self, texts):
        scores = self.log_probabilities("input_token_logprobs", texts, 1, 0, logprob_start_len=0)
        return [text[1:] for text in scores]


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
        ratios = trained.ratios_to_stock(model, servers)
        assert max(ratios("ours")) <= trained.MOST_ERROR < min(ratios("faulty"))
    log = servers["ours"].log.read_text()
    for op in ("MoE", "linear"):
        assert re.search(f"{format} .*{op} .* runs on the plugin's kernels", log)
    assert not re.search("SELF-CHECK FAILED|sm12x: SGLang's|feature is off", log)
    assert "sm12x:" not in servers["stock"].log.read_text()


def test_a_trained_model_is_as_close_to_float32_as_on_stock(trained_model, tmp_path):
    assert_as_close_to_float32_as_stock(trained_model, tmp_path, "FP8")


def test_in_nvfp4_it_is_as_close_to_float32_as_on_marlin(trained_model, tmp_path):
    model = trained.in_nvfp4(trained_model, tmp_path / "nvfp4")
    marlin = "--moe-runner-backend", "marlin", "--fp4-gemm-backend", "marlin"
    ours = trained.WITH_16_BIT_ACTIVATIONS
    assert_as_close_to_float32_as_stock(model, tmp_path, "NVFP4", marlin, **ours)


def test_a_race_and_a_handover_change_no_accuracy(trained_model, tmp_path):
    raced.assert_both_are_as_close_as_stock(Sglang, trained_model, tmp_path)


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
