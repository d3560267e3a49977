"""`vllm serve`, over HTTP. SM12X_TEST_SERVE_ARGS adds flags to every server."""

import os
import re
import shlex
import sys

import torch

from sm12x_plugin.bench.server import free_port
from tests.gpu.serving import NEW_TOKENS, Server, as_a_host

# Several servers are to fit on one card.
LIMITS = shlex.split(
    "--max-model-len 4096 --max-num-seqs 16 --gpu-memory-utilization 0.03 "
    "--kv-cache-memory-bytes 512M --no-enable-prefix-caching"
)


class Vllm(Server):
    def __init__(self, model, log, *flags, deep_gemm=False, **environment):
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += [*LIMITS, *shlex.split(os.environ.get("SM12X_TEST_SERVE_ARGS", ""))]
        # DeepGEMM would requantize stock's weights, and warm up for minutes.
        environment |= dict(
            VLLM_USE_DEEP_GEMM=str(int(deep_gemm)),
            VLLM_DEEP_GEMM_WARMUP="skip",
            VLLM_NO_USAGE_STATS="1",
            VLLM_HOST_IP="127.0.0.1",
        )
        super().__init__([*command, *flags], environment, log)

    def assert_log_shows(self, *patterns):
        log = self.log.read_text()
        # From the logger, as the progress bar can be turned off.
        for pattern in ("Graph capturing finished", *patterns):
            assert re.search(pattern, log), pattern
        log = log.replace("own kernel runs this router and shared", "")
        assert not re.search("SELF-CHECK FAILED|sm12x: .*(Experts runs|kernel runs|is off)", log)

    def complete(self, bodies):
        return [reply["choices"][0] for reply in self.post_at_once("/v1/completions", bodies)]

    def generate(self, prompts):
        return self.sample(prompts, NEW_TOKENS)

    def likeliest(self, prompt, count):
        body = dict(prompt=prompt, max_tokens=count, temperature=0, return_token_ids=True)
        return self.complete([body])[0]["token_ids"]

    def count_of(self, tokens):
        """The count so far of "draft" or of "accepted" tokens."""
        counts = re.findall(rf"num_{tokens}_tokens_total\{{.*\}} (.+)", self.text("/metrics"))
        return sum(map(float, counts))

    def sample(self, prompts, count):
        """A prompt has the same seed on every server."""
        options = dict(max_tokens=count, ignore_eos=True, logprobs=0, return_token_ids=True)
        bodies = [dict(prompt=prompt, seed=sum(prompt), **options) for prompt in prompts]
        return [
            list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
            for choice in self.complete(bodies)
        ]

    def prompt_scores(self, texts):
        choices = self.complete([dict(prompt=t, max_tokens=1, prompt_logprobs=0) for t in texts])
        return [
            [
                (token, entry[str(token)]["logprob"])
                for token, entry in zip(text[1:], choice["prompt_logprobs"][1:], strict=True)
            ]
            for text, choice in zip(texts, choices, strict=True)
        ]


def two_ranks(model, log, *flags, **environment):
    """The server, and any other that it needs."""
    flags += "--tensor-parallel-size", "2"
    if torch.cuda.device_count() > 1:
        return [Vllm(model, log, *flags, **environment)]
    flags += "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())
    flags += "--disable-custom-all-reduce", "--node-rank"
    environment["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
    second = log.with_suffix(".second.log")
    return [
        Vllm(model, log, *flags, "0", **as_a_host(0), **environment),
        Vllm(model, second, *flags, "1", "--headless", **as_a_host(1), **environment),
    ]
