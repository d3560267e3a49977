"""`vllm serve --plugin sm12x` beside stock vLLM, over HTTP and with CUDA graphs on.

SM12X_TEST_SERVE_ARGS adds flags to both servers.
"""

import contextlib
import itertools
import json
import os
import random
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import VOCABULARY, write_checkpoint

START_SECONDS = 600
NEW_TOKENS = 48


class Server:
    def __init__(self, model, log, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        command += shlex.split(
            f"--host 127.0.0.1 --port {port} --max-model-len 2048 --max-num-seqs 16 "
            "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 512M --no-enable-prefix-caching "
            + os.environ.get("SM12X_TEST_SERVE_ARGS", "")
        )
        # DeepGEMM would requantize stock's weights, and warm up for minutes.
        environment = os.environ | {"SM12X_FORCE": "1", "VLLM_USE_DEEP_GEMM": "0"}
        environment |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, env=environment, stdout=file, stderr=file, start_new_session=True
            )

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(f"{self.url}/health", timeout=5),
            ):
                return
            time.sleep(1)
        pytest.fail(f"the server did not start:\n{self.log.read_text()[-6000:]}")

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def complete(self, prompts, **options):
        def one(prompt):
            body = json.dumps({"prompt": prompt, **options}).encode()
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{self.url}/v1/completions", body, headers)
            with urllib.request.urlopen(request, timeout=120) as response:
                return json.load(response)["choices"][0]

        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(one, prompts))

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


def distance(first, second):
    """The mean difference in log-probability, over each pair of texts until the two part."""
    differences = []
    for one, other in zip(first, second, strict=True):
        pairs = zip(one, other, strict=True)
        shared = itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)
        differences += [abs(a - b) for (_, a), (_, b) in shared]
    assert len(differences) >= 2 * len(first), "the texts part at once"
    return statistics.mean(differences)


@pytest.mark.parametrize("scheme", ["block", "channel"])
def test_served_log_probabilities_agree_with_stock(scheme, tmp_path):
    model = write_checkpoint(tmp_path / "model", scheme)
    rng = random.Random(0)
    lengths = [1, 2, 5, 9, 17, 30, 60, 100, 150, 300, 500, 900]
    prompts = [rng.choices(range(2, VOCABULARY), k=length) for length in lengths]

    with (
        contextlib.closing(Server(model, tmp_path / "stock.log")) as stock,
        contextlib.closing(Server(model, tmp_path / "ours.log", "--plugin", "sm12x")) as ours,
    ):
        stock.wait_until_ready()
        ours.wait_until_ready()
        decoded = stock.generate(prompts)
        scored = stock.score(prompts, decoded)
        # Twelve requests at once decode on the sorting kernels, and four on the decode kernels.
        by_fours = [
            text for first in (0, 4, 8) for text in ours.generate(prompts[first : first + 4])
        ]
        distances = {
            "prompt": distance(ours.score(prompts, decoded), scored),
            "decoding 12": distance(ours.generate(prompts), decoded),
            "decoding 4": distance(by_fours, decoded),
        }

    # Stock against itself: the same tokens through its decode and through its prefill.
    noise = distance(decoded, scored)
    print(f"{scheme}: stock against itself {noise:.4f}; ours against stock {distances}")
    log = ours.log.read_text()
    assert "runs on Sm12xExperts" in log and "Capturing CUDA graphs" in log
    assert "SELF-CHECK FAILED" not in log and "TritonExperts runs" not in log
    assert "Sm12xExperts" not in stock.log.read_text()
    assert max(distances.values()) <= noise
