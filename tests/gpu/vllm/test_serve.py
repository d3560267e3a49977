"""`vllm serve --plugin sm12x` beside stock vLLM, over HTTP and with CUDA graphs on.

SM12X_TEST_SERVE_ARGS adds flags to both servers.
"""

import os
import re
import shlex
import sys

import pytest

from tests.checkpoints import write_checkpoint
from tests.gpu.serving import NEW_TOKENS, Server, assert_servers_agree

# From the logger, as the progress bar can be turned off.
CAPTURED_GRAPHS = "Graph capturing finished"


class Vllm(Server):
    def __init__(self, model, log, *flags, deep_gemm=False):
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        command += shlex.split(
            "--max-model-len 2048 --max-num-seqs 16 --gpu-memory-utilization 0.05 "
            "--kv-cache-memory-bytes 512M --no-enable-prefix-caching "
            + os.environ.get("SM12X_TEST_SERVE_ARGS", "")
        )
        # DeepGEMM would requantize stock's weights, and warm up for minutes.
        environment = dict(
            VLLM_USE_DEEP_GEMM=str(int(deep_gemm)),
            VLLM_NO_USAGE_STATS="1",
            VLLM_HOST_IP="127.0.0.1",
        )
        super().__init__(command, environment, log)

    def complete(self, prompts, **options):
        bodies = [{"prompt": prompt, **options} for prompt in prompts]
        return [reply["choices"][0] for reply in self.post_at_once("/v1/completions", bodies)]

    def generate(self, prompts):
        """Each prompt's new tokens and their log-probabilities, sampled from a fixed seed."""
        options = dict(seed=0, ignore_eos=True, logprobs=0, return_token_ids=True)
        return [
            list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
            for choice in self.complete(prompts, max_tokens=NEW_TOKENS, **options)
        ]

    def score(self, prompts, continuations):
        """The same, when the continuations are given as part of the prompts."""
        tails = [[token for token, _ in continuation] for continuation in continuations]
        texts = [prompt + tail for prompt, tail in zip(prompts, tails, strict=True)]
        choices = self.complete(texts, max_tokens=1, prompt_logprobs=0)
        return [
            [
                (token, entry[str(token)]["logprob"])
                for token, entry in zip(tail, choice["prompt_logprobs"][-len(tail) :], strict=True)
            ]
            for tail, choice in zip(tails, choices, strict=True)
        ]


@pytest.mark.parametrize("scheme", ["block", "channel"])
def test_served_log_probabilities_agree_with_stock(scheme, tmp_path):
    model = write_checkpoint(tmp_path / "model", scheme)
    stock = Vllm(model, tmp_path / "stock.log")
    ours = Vllm(model, tmp_path / "ours.log", "--plugin", "sm12x")
    assert_servers_agree(stock, ours)
    log = ours.log.read_text()
    assert "runs on Sm12xExperts" in log and CAPTURED_GRAPHS in log
    assert ("runs on Sm12xLinearKernel" in log) is (scheme == "block")
    assert not re.search(
        "SELF-CHECK FAILED|TritonExperts runs|own kernel runs|sm12x: this vLLM", log
    )
    assert "Sm12x" not in stock.log.read_text()


def test_mxfp4_experts_agree_with_stock_on_the_same_values_in_fp8(tmp_path):
    stock = Vllm(
        write_checkpoint(tmp_path / "fp8", "block", "mxfp4 in fp8"), tmp_path / "stock.log"
    )
    model = write_checkpoint(tmp_path / "fp4", "block", "mxfp4")
    ours = Vllm(model, tmp_path / "ours.log", "--plugin", "sm12x")
    assert_servers_agree(stock, ours)
    log = ours.log.read_text()
    assert re.search("MXFP4 MoE .* runs on Sm12xExperts", log) and CAPTURED_GRAPHS in log
    assert not re.search("SELF-CHECK FAILED|own kernel runs|sm12x: this vLLM", log)
