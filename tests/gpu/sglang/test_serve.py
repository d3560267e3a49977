"""`sglang serve --plugin sm12x` beside stock SGLang, over HTTP and with CUDA graphs on.

SM12X_TEST_SGLANG_ARGS adds flags to both servers.
"""

import os
import re
import shlex
import sys

from tests.checkpoints import write_checkpoint
from tests.gpu.serving import NEW_TOKENS, Server, assert_servers_agree


class Sglang(Server):
    def __init__(self, model, log, *flags):
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, *flags]
        command += shlex.split(
            "--context-length 2048 --max-running-requests 16 --max-total-tokens 32768 "
            "--disable-radix-cache --skip-tokenizer-init "
            + os.environ.get("SM12X_TEST_SGLANG_ARGS", "")
        )
        super().__init__(command, {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"}, log)

    def log_probabilities(self, which, texts, new_tokens, **options):
        sampling = dict(temperature=0, max_new_tokens=new_tokens, ignore_eos=True)
        options |= dict(sampling_params=sampling, return_logprob=True)
        replies = self.post_at_once("/generate", [{"input_ids": t, **options} for t in texts])
        return [
            [(token, value) for value, token, _ in reply["meta_info"][which][-NEW_TOKENS:]]
            for reply in replies
        ]

    def generate(self, prompts):
        return self.log_probabilities("output_token_logprobs", prompts, NEW_TOKENS)

    def score(self, prompts, continuations):
        texts = [
            prompt + [token for token, _ in continuation]
            for prompt, continuation in zip(prompts, continuations, strict=True)
        ]
        return self.log_probabilities("input_token_logprobs", texts, 1, logprob_start_len=0)


def test_served_log_probabilities_agree_with_stock(tmp_path):
    model = write_checkpoint(tmp_path / "model", "block")
    stock = Sglang(model, tmp_path / "stock.log")
    ours = Sglang(model, tmp_path / "ours.log", "--plugin", "sm12x")
    assert_servers_agree(stock, ours)
    log = ours.log.read_text()
    assert all(
        re.search(f"FP8 {op} .* runs on the plugin's kernels", log) for op in ("MoE", "linear")
    )
    assert not re.search("SELF-CHECK FAILED|sm12x: SGLang's|sm12x: this SGLang", log)
    assert "sm12x:" not in stock.log.read_text()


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
    assert not re.search("SELF-CHECK FAILED|own kernel runs this (MX )?MoE|sm12x: this SGLang", log)
