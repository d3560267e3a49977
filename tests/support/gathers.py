"""Helps to test the indexer's split: a group of ranks on gloo, and a watch on vLLM's calls."""

import time
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist

from sm12x_plugin.comm import indexer
from sm12x_plugin.ops.attention.op import share_swapped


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


class SplitCall(NamedTuple):
    """How a call that vLLM's ranks have split compares with the whole indexer's."""

    # Some row has picked a key that lies past the count of its picks.
    drops_keys: bool
    # The most picks of one row that the other list lacks.
    most_swapped: float


def compare_splits(patch, calls):
    """Have vLLM run each indexer whole and then split, and add a `SplitCall` for each output."""
    from sm12x_plugin.engines.vllm import indexer as adapter

    split, fill_in, gathered = adapter._split, indexer.IndexerSplit.fill_in, []

    def compared(run, prefix, query, outputs):
        rows = [output[: len(query)] for output in outputs]

        def from_blank(call, *given):
            for each in rows:  # So that a row which only one of the two writes shows.
                each.fill_(-1)
            return call(*given)

        from_blank(run)
        whole = [each.clone() for each in rows]
        gathered.clear()
        result = from_blank(split, run, prefix, query, outputs)
        for actual, expected in zip(rows, whole, strict=True) if gathered else ():
            swapped = share_swapped(actual, expected).max().item() * expected.shape[1]
            calls.append(SplitCall(bool(expected.max() >= expected.shape[1]), round(swapped, 1)))
        return result

    patch(adapter, "_split", compared)
    patch(indexer.IndexerSplit, "fill_in", lambda *given: gathered.append(fill_in(*given)))
