"""`sglang serve`, over HTTP. SM12X_TEST_SGLANG_ARGS adds flags to every server."""

import os
import shlex
import sys

import torch

from sm12x_plugin.bench.server import free_port
from tests.gpu.serving import NEW_TOKENS, Server, as_a_host


class Sglang(Server):
    def __init__(self, model, log, *flags, takes_text=False, **environment):
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model]
        command += shlex.split(
            "--context-length 2048 --max-running-requests 16 --max-total-tokens 32768 "
            "--disable-radix-cache " + os.environ.get("SM12X_TEST_SGLANG_ARGS", "")
        )
        command += [] if takes_text else ["--skip-tokenizer-init"]
        environment = {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"} | environment
        super().__init__([*command, *flags], environment, log)

    def log_probabilities(self, which, texts, new_tokens, temperature, **options):
        sampling = dict(temperature=temperature, max_new_tokens=new_tokens, ignore_eos=True)
        options |= dict(sampling_params=sampling, return_logprob=True)
        replies = self.post_at_once("/generate", [{"input_ids": t, **options} for t in texts])
        return [[(token, value) for value, token, _ in r["meta_info"][which]] for r in replies]

    def generate(self, prompts):
        return self.log_probabilities("output_token_logprobs", prompts, NEW_TOKENS, 0)

    def likeliest(self, prompt, count):
        (scored,) = self.log_probabilities("output_token_logprobs", [prompt], count, 0)
        return [token for token, _ in scored]

    def sample(self, prompts, count):
        return self.log_probabilities("output_token_logprobs", prompts, count, 1)

    def prompt_scores(self, texts):
        scores = self.log_probabilities("input_token_logprobs", texts, 1, 0, logprob_start_len=0)
        return [text[1:] for text in scores]


def two_ranks(model, log, *flags, **environment):
    """The server, and any other that it needs."""
    flags += "--tp-size", "2"
    if torch.cuda.device_count() > 1:
        return [Sglang(model, log, *flags, **environment)]
    flags += "--nnodes", "2", "--dist-init-addr", f"127.0.0.1:{free_port()}"
    flags += "--disable-custom-all-reduce", "--node-rank"
    environment["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
    return [
        Sglang(model, file, *flags, str(rank), **as_a_host(rank), **environment)
        for rank, file in enumerate([log, log.with_suffix(".second.log")])
    ]
