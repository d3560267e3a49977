"""Real ranks on gloo, of which one is late, absent, elsewhere or failing."""

import logging
import time

import pytest
import torch.distributed as dist

from sm12x_plugin.autotune import group, server
from sm12x_plugin.autotune.group import Group
from sm12x_plugin.ops.linear.spec import LinearSpec
from tests.support.ranks import on_ranks
from tests.support.servers import PlainServer


def with_a_group(ranks, steps):
    """What `steps(group, rank)` gives on each rank, and the warnings of them all."""

    def run(rank):
        lines = []
        own = Group(dist.group.WORLD, lambda *entry: lines.append(entry))
        return steps(own, rank), [line for level, line in lines if level >= logging.WARNING]

    results, warnings = zip(*on_ranks(ranks, run), strict=True)
    return list(results), [line for lines in warnings for line in lines]


def test_every_rank_gets_every_answer():
    def steps(own, rank):
        return own.gather("a", rank), own.first("b", "why" if rank == 2 else None)

    assert with_a_group(4, steps) == ([([0, 1, 2, 3], "why")] * 4, [])


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("limit", ["SECONDS_TO_WAIT", "SECONDS_WHILE_SERVING"])
def test_a_late_rank_costs_one_wait_and_one_line(late, limit, monkeypatch):
    def steps(own, rank):
        own.gather("the start", None, 30)
        own.is_serving = limit == "SECONDS_WHILE_SERVING"
        time.sleep(1.5 * (rank == late))
        return [own.gather(step, rank) for step in "abc"]

    monkeypatch.setattr(group, limit, 0.5)
    results, (line,) = with_a_group(3, steps)
    assert results == [[None] * 3] * 3 and f"rank {late} took over 0.5 s" in line


def test_none_waits_for_a_rank_that_has_failed():
    def steps(own, rank):
        try:
            return own.run("a", lambda: 1 / (1 - rank))
        except ZeroDivisionError:
            return "raised"

    assert with_a_group(2, steps)[0] == [None, "raised"]


def test_nor_for_one_that_has_other_layers():
    results, (line,) = with_a_group(2, lambda own, rank: own.gather(f"layer {rank}", None))
    assert results == [None, None] and "rank 1 went on to layer 1" in line


@pytest.mark.parametrize(
    ("second", "why"),
    [
        ((12, 0), "the plugin takes FP8 block on this card"),
        ((8, 6), "the ranks differ in capability"),
        (None, "a rank did not answer, and may lack the plugin"),
    ],
)
def test_mixed_cards_and_a_missing_plugin_leave_every_layer_to_the_engine(second, why, monkeypatch):
    def choose(rank):
        capability = second if rank else (12, 0)
        own = PlainServer(capability=capability, group=dist.group.WORLD)
        return own.decide(LinearSpec(128, 128)).why if capability else why

    monkeypatch.setattr(server, "SECONDS_FOR_THE_ROLL_CALL", 30 if second else 0.5)
    assert on_ranks(2, choose) == [why, why]
