"""An engine's server in a process group of its own, and how far two of them differ."""

import contextlib
import itertools
import os
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from sm12x_plugin.bench import server
from sm12x_plugin.bench.client import ServerError
from tests.support.checkpoints import VOCABULARY

START_SECONDS = 900
NEW_TOKENS = 48
ON_OUR_BLOCK = "MoE block .* runs on the plugin's kernels at 1 to 16"


class Server(server.Server):
    """A subclass has `sample` and `prompt_scores`, which give (token, log-probability) lists."""

    def __init__(self, command, environment, log):
        environment = os.environ | {"SM12X_FORCE": "1", "SM12X_PLUGIN": "0"} | environment
        super().__init__(command, environment, log)
        self.shares_a_gpu = "NCCL_HOSTID" in environment

    def wait_until_ready(self):
        try:
            super().wait_until_ready(START_SECONDS)
        except ServerError:
            pytest.fail(f"the server did not start:\n{self.log.read_text()[-6000:]}")

    def close(self):
        self._group.close()

    def score(self, prompts, continuations):
        """What `generate` gave, when its tokens come as part of the prompts."""
        texts = [
            prompt + [token for token, _ in continuation]
            for prompt, continuation in zip(prompts, continuations, strict=True)
        ]
        return [scores[-NEW_TOKENS:] for scores in self.prompt_scores(texts)]

    def post_at_once(self, path, bodies):
        with ThreadPoolExecutor(len(bodies)) as clients:
            return list(clients.map(lambda body: self.ask(path, body), bodies))


@contextlib.contextmanager
def running(groups):
    """Gives each group's first server, which takes the requests, and then closes them all."""
    with contextlib.ExitStack() as stack:
        for group in groups.values():
            for each in group:
                stack.callback(each.close)
        yield {name: group[0] for name, group in groups.items()}


def as_a_host(rank):
    """Variables with which one GPU holds several ranks, as NCCL then sees a host for each."""
    loopback = dict(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return loopback | dict(NCCL_HOSTID=f"host{rank}")


def distance(first, second):
    """The mean difference in log-probability, over each pair of texts until the two part."""
    differences = []
    for one, other in zip(first, second, strict=True):
        pairs = zip(one, other, strict=True)
        shared = itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)
        differences += [abs(a - b) for (_, a), (_, b) in shared]
    assert len(differences) >= 2 * len(first), "the texts part at once"
    return statistics.mean(differences)


def compare_servers(stock, ours):
    """Ours against stock, the worst way, and stock against itself."""
    rng = random.Random(0)
    lengths = [1, 2, 5, 9, 17, 30, 60, 100, 150, 300, 500, 900]
    prompts = [rng.choices(range(2, VOCABULARY), k=length) for length in lengths]
    with contextlib.closing(stock), contextlib.closing(ours):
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
    print(f"Stock against itself {noise:.4f}; ours against stock {distances}")
    return max(distances.values()), noise


def assert_servers_agree(stock, ours):
    worst, noise = compare_servers(stock, ours)
    assert worst <= noise
