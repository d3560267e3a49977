"""How the ranks divide the indexer's rows, and when they do."""

import random

import pytest
import torch

from sm12x_plugin.comm import indexer
from sm12x_plugin.comm.indexer import IndexerSplit, Prefill, balanced
from tests.support.gathers import GlooGroup
from tests.support.ranks import on_ranks
from tests.support.servers import PlainServer

# V4-Flash has 64 heads of 128 values, picks 512 keys, and has a key for every four tokens.
V4 = 64 * 128, 512
PCIE, ETHERNET = (30e-6, 1 / 20e9), (200e-6, 1 / 0.1e9)


def last_chunk(length, rows=8192):
    return Prefill((length,), (rows,), 4)


@pytest.mark.parametrize("seed", range(30))
def test_no_rank_scores_more_than_its_share_and_one_row(seed):
    draw = random.Random(seed)
    ranks, ratio = draw.choice([2, 4, 8]), draw.choice([1, 2, 4])
    new = [draw.choice([1, 7, 300, 2000]) for _ in range(draw.randint(1, 9))]
    lengths = [rows + draw.choice([0, 256, 100_000, 1_000_000]) for rows in new]
    keys = [
        (position + 1) // ratio
        for length, rows in zip(lengths, new, strict=True)
        for position in range(length - rows, length)
    ]
    shares = balanced(Prefill(tuple(lengths), tuple(new), ratio), ranks)
    assert sum(shares.rows) == len(keys) and len(shares.rows) == ranks
    assert shares.keys == [sum(keys[shares.of(rank)]) for rank in range(ranks)]
    assert max(shares.keys) <= sum(keys) / ranks + max(keys) + 1


@pytest.mark.parametrize(
    ("prefill", "link", "is_split"),
    [
        (last_chunk(8192), PCIE, False),
        (last_chunk(32_768), PCIE, False),
        (last_chunk(65_536), PCIE, True),
        (last_chunk(2**20), PCIE, True),
        (last_chunk(2**20), ETHERNET, False),
        (last_chunk(2**20, rows=100), PCIE, False),
    ],
)
def test_only_a_long_prompt_on_a_fast_enough_link_is_split(prefill, link, is_split):
    assert bool(IndexerSplit(0, 2, None, *link).shares(prefill, *V4)) is is_split


def start(ranks, make_group=GlooGroup, obstacles=None, capability=(12, 0)):
    def run(rank):
        group = make_group()
        server = PlainServer(capability=capability, group=group.cpu_group)
        split = indexer.set_up(server, group, obstacles and obstacles[rank])
        return split and (split.latency, split.seconds_a_byte), [line for _, line in server.lines]

    return on_ranks(ranks, run)


def test_all_ranks_go_by_the_slowest_ones_link():
    def slow_on_one_rank():
        return GlooGroup(1e8 if torch.distributed.get_rank() == 2 else 1e12)

    (link, lines), *others = start(4, slow_on_one_rank)
    assert link[1] >= 1e-8 and all(other == (link, lines) for other in others)
    assert lines[0].startswith("4 ranks split the indexer's rows")


class Scrambling(GlooGroup):
    def all_gatherv(self, input_, sizes):
        return super().all_gatherv(input_, sizes).roll(self.rank_in_group, 0)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (dict(make_group=Scrambling), "a test of the gather failed"),
        (dict(obstacles=[None, "it has no NCCL"]), "it has no NCCL"),
    ],
)
def test_trouble_on_one_rank_turns_it_off_on_all(trouble, reason):
    line = f"every rank runs the whole indexer, because {reason}"
    assert start(2, **trouble) == [(None, [line])] * 2


@pytest.mark.parametrize(
    ("setting", "capability", "is_on"),
    [
        (("SM12X_DISABLE", "indexer-split"), (12, 0), False),
        (("SM12X_OPS", "none"), (12, 0), False),
        (("SM12X_FORCE", "0"), (9, 0), False),
        (("SM12X_FORCE", "1"), (9, 0), True),
    ],
)
def test_the_settings_and_the_card_decide(setting, capability, is_on, monkeypatch):
    monkeypatch.setenv(*setting)
    assert [bool(link) for link, _ in start(2, capability=capability)] == [is_on] * 2
