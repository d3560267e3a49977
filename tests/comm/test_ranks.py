"""Real processes that agree on INT8, or decline it, over gloo."""

import time

import pytest
import torch
import torch.distributed as dist

from sm12x_plugin.comm import all_reduce, int8
from tests.conftest import ON_GPU
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(ON_GPU, reason="a fork cannot use CUDA")


def set_up(obstacle=None, own=lambda x: time.sleep(0.004), gather=dist.all_gather_into_tensor):
    """By default, the engine's own sums 2 GB/s."""
    log, wires = [], int8.Wires(dist.get_world_size(), dist.all_to_all_single, gather)
    where = torch.device("cpu")
    ours = all_reduce.set_up(
        dist.group.WORLD, wires, own, where, obstacle, lambda _, line: log.append(line)
    )
    return ours, log


def share_of(rank):
    return torch.randn(3, 5120, generator=torch.Generator().manual_seed(rank)).bfloat16()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_every_rank_ends_with_the_same_bits_each_time(ranks):
    def run(rank):
        (ours, log), x = set_up(), share_of(rank)
        first, strided = ours(x), x.T.contiguous().T
        assert torch.equal(ours(strided, strided), first) and ours.calls == 2
        assert log[-1] == "INT8 all-reduces so far: 1"
        assert ours.takes(x.new_empty(2**20)) and not ours.takes(torch.empty(2**20))
        assert not ours.takes(x)
        return first, ours.fewest_values

    (first, fewest), *others = on_ranks(ranks, run)
    assert all(torch.equal(first, total) and fewest == size for total, size in others)
    exact = sum(share_of(rank).float() for rank in range(ranks))
    assert (first - exact).norm() / exact.norm() < 0.015


def swapping(out, x):
    dist.all_gather_into_tensor(out, x)
    out.copy_(out.view(2, -1).flip(0).flatten())


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (dict(obstacle="it has no NCCL"), "on rank 1, it has no NCCL"),
        (dict(gather=swapping), "on rank 1, SELF-CHECK FAILED"),
        (dict(own=lambda x: None), "it would be slower"),
        ("kernels", "on rank 1, its kernels did not run"),
        ("late", "on rank 1, the plugin did not answer"),
    ],
)
def test_one_rank_that_cannot_take_part_makes_all_decline(trouble, reason, monkeypatch):
    def run(rank):
        if trouble == "late":
            monkeypatch.setattr("sm12x_plugin.autotune.group.SECONDS_FOR_THE_OTHERS", 0.2)
            if rank:
                dist.barrier()  # Until the first has given up.
        if trouble == "kernels" and rank:
            monkeypatch.setattr(int8.kernels, "sum_shares_kernel", None)
        outcome = set_up(**trouble if rank and isinstance(trouble, dict) else {})
        if trouble == "late" and not rank:
            dist.barrier()
        return outcome

    first, second = on_ranks(2, run)
    assert first == second and first[0] is None and reason in first[1][0]
