"""An engine's server in a process group of its own, and how far two of them differ."""

import contextlib
import itertools
import json
import os
import random
import re
import socket
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from sm12x_plugin.bench.compare import server
from tests.support.checkpoints import VOCABULARY

START_SECONDS = 600
NEW_TOKENS = 48


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server(server.Server):
    """A subclass has `sample` and `prompt_scores`, which give (token, log-probability) lists."""

    def __init__(self, command, environment, log):
        environment = os.environ | {"SM12X_FORCE": "1", "SM12X_PLUGIN": "0"} | environment
        super().__init__(command, environment, log)

    def wait_until_ready(self):
        try:
            super().wait_until_ready(START_SECONDS)
        except server.ServerError:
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


def racing(folder):
    """Variables for a server that races its layers, and keeps the results in this folder."""
    return {"SM12X_DISABLE": "", "SM12X_CACHE_DIR": str(folder)}


def assert_raced_and_move_the_handover(first, folder):
    """To between the graphs of 4 and of 8 tokens, for every layer. Returns the file's text."""
    log = first.log.read_text()
    assert "was not raced" not in log and log.count("kernels by batch size") >= 1
    print(*re.findall(r"sm12x: .*|  (?:layer  |moe E=|linear N=).*", log), sep="\n")
    (path,) = folder.glob("sm*.json")
    content = json.loads(path.read_text())
    for timing in content["timings"]:
        assert {1, 4, 8, 16} < set(timing["tokens"]) and f"  {timing['layer']}  " in log
        pairs = zip(timing["tokens"], timing["plugin_microseconds"], strict=True)
        timing["engine_microseconds"] = [ours * (2 if size <= 4 else 0.5) for size, ours in pairs]
    path.write_text(json.dumps(content))
    return path.read_text()


def assert_handed_over(second, folder, stored):
    log = second.log.read_text()
    assert all(re.search(f"{op} .* runs on .* 1 to 5 tokens", log) for op in ("MoE", "linear"))
    assert [path.read_text() for path in folder.glob("sm*.json")] == [stored]
