"""The judge of the servers' accuracy, on servers whose errors are known."""

import pytest

from tests.gpu.judge import Judge


class Server:
    """It samples one token over and over, and a token's error is its id times a factor."""

    shares_a_gpu = False

    def __init__(self, token, in_decode=1):
        self.token, self.in_decode = token, in_decode

    def wait_until_ready(self):
        pass

    def prompt_scores(self, texts):
        return [[(token, token) for token in text[1:]] for text in texts]

    def sample(self, prompts, count):
        return [[(self.token, self.token * self.in_decode)] * count for _ in prompts]


@pytest.mark.parametrize(
    ("is_paired", "ours", "ratio"),
    [(False, Server(3), 1.5), (True, Server(3), 1), (True, Server(1, in_decode=1.2), 1.2)],
    ids=["a harder text counts", "paired, it does not", "an easier text hides no fault"],
)
def test_decoding_is_judged_against_stock(is_paired, ours, ratio):
    judge = Judge([[5] * 80] * 2, lambda texts: [[(t, 0) for t in text[1:]] for text in texts])
    judge.is_paired = is_paired
    ratios = judge.ratios_to_stock({"stock": Server(2), "ours": ours})("ours")
    assert ratios == pytest.approx([1, ratio, ratio])
