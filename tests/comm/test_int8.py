"""The collective's numbers, with ranks as threads, so that a GPU runs them too."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sm12x_plugin.comm import int8
from tests.layers import DEVICE, seeded

GROUP = int8.GROUP


def all_reduce(inputs, sent=None):
    """The first rank's result. `sent` collects the bytes that it hands to the wires."""
    ranks, turn = len(inputs), threading.Lock()
    posted, everyone = [None] * ranks, threading.Barrier(ranks, timeout=60)

    def run(rank):
        def exchange(out, x, part):
            posted[rank] = x.clone()
            turn.release()
            everyone.wait()
            out.copy_(torch.cat([part(each) for each in posted]))
            everyone.wait()
            turn.acquire()
            if sent is not None and rank == 0:
                sent.append(x.nbytes)

        wires = int8.Wires(
            ranks,
            lambda out, x: exchange(out, x, lambda each: each.chunk(ranks)[rank]),
            lambda out, x: exchange(out, x, lambda each: each),
        )
        with turn:  # The interpreter runs one kernel at a time.
            return int8.all_reduce(inputs[rank], wires, torch.full_like(inputs[rank], torch.nan))

    with ThreadPoolExecutor(ranks) as threads:
        first, *others = threads.map(run, range(ranks))
    assert all(torch.equal(first.view(torch.int16), other.view(torch.int16)) for other in others)
    return first


def normal(ranks, *size, dtype=torch.bfloat16):
    return torch.randn(ranks, *size, generator=seeded(), device=DEVICE).to(dtype)


def error_of(actual, inputs):
    exact = inputs.double().sum(0)
    return ((actual.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("ranks", "size"), [(2, (1, 1)), (3, (5, 2881)), (8, (5, 7168))])
def test_normal_values_come_out_within_a_hundredth(ranks, size, dtype):
    inputs = normal(ranks, *size, dtype=dtype)
    assert error_of(all_reduce(inputs), inputs) < 0.01


def test_the_wires_carry_at_most_053_of_the_bytes():
    inputs, sent = normal(2, 8, 7168), []
    all_reduce(inputs, sent)
    to_all, gathered = sent
    assert to_all == 2 * gathered == int8.WIRE_SHARE * inputs[0].nbytes < 0.53 * inputs[0].nbytes


def test_an_outlier_costs_only_its_own_group():
    inputs = normal(4, 4, 16 * GROUP)
    clean = all_reduce(inputs)
    inputs[..., 3 * GROUP + 5] = 1000
    spoilt, others = all_reduce(inputs), torch.arange(16 * GROUP, device=DEVICE) // GROUP != 3
    assert torch.equal(spoilt[:, others], clean[:, others])
    assert error_of(spoilt[:, 3 * GROUP + 5], inputs[..., 3 * GROUP + 5]) < 0.01


def test_outlying_channels_cost_the_rest_what_the_docs_say():
    inputs, is_outlier = normal(2, 16, 4096), torch.arange(4096, device=DEVICE) % 512 == 0
    inputs[..., is_outlier] *= 100
    assert 0.1 < error_of(all_reduce(inputs)[:, ~is_outlier], inputs[..., ~is_outlier]) < 0.14


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_what_is_not_finite_spoils_only_its_own_group(value):
    inputs = normal(2, 6, GROUP)
    inputs[:, 0] = 0
    clean = all_reduce(inputs)
    inputs[1, 4, 9] = value
    spoilt = all_reduce(inputs)
    assert spoilt[4].isnan().all() and not clean[0].any()
    assert torch.equal(spoilt[[0, 1, 2, 3, 5]], clean[[0, 1, 2, 3, 5]])


@pytest.mark.parametrize("scale", [1e-20, 1e30])
def test_any_size_of_values(scale):
    inputs = normal(2, 3, GROUP) * scale
    assert error_of(all_reduce(inputs), inputs) < 0.01


def test_a_float16_sum_near_the_largest_stays_finite():
    for total in (65_280, 65_504, -65_504):
        inputs = torch.full((2, 1, GROUP), total / 2, dtype=torch.float16, device=DEVICE)
        assert error_of(all_reduce(inputs), inputs) < 0.01
    assert all_reduce(inputs * 1.5).isinf().all()
