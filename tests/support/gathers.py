"""An engine's group of ranks, with gloo in place of NCCL."""

import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

from sm12x_plugin.comm import indexer


class GlooGroup:
    """The part of both engines' `GroupCoordinator` that gathers rows."""

    unique_name, device = "tp:0", torch.device("cpu")
    pynccl_comm = SimpleNamespace(disabled=False, available=True)
    device_communicator = SimpleNamespace(pynccl_comm=pynccl_comm)

    def __init__(self, bytes_a_second=float("inf")):
        self.cpu_group, self.bytes_a_second = dist.group.WORLD, bytes_a_second
        self.world_size, self.rank_in_group = dist.get_world_size(), dist.get_rank()
        self.gathers = []

    def all_gatherv(self, input_, sizes):
        assert input_.is_contiguous() and len(input_) == sizes[self.rank_in_group]
        self.gathers.append(sizes)
        whole = input_.new_empty(sum(sizes), *input_.shape[1:])
        whole.split(sizes)[self.rank_in_group].copy_(input_)
        for rank, rows in enumerate(whole.split(sizes)):
            dist.broadcast(rows, rank)
        time.sleep(whole.nbytes / self.bytes_a_second)
        return whole


def make_small_prompts_pay(patch):
    """Pretend that the card is very slow, so that batches which a CPU can score are split."""
    patch(indexer, "_OPERATIONS_A_SECOND", 1e3)
    patch(indexer, "FEWEST_ROWS", 32)
