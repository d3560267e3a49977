"""The link check and the INT8 all-reduce on real NCCL, between two cards or two ranks of one."""

import contextlib
import itertools
import time

import pytest
import torch
import torch.distributed as dist

from sm12x_plugin.comm import check, int8, probe, ranks, result, timing
from sm12x_plugin.core.worker import Worker
from tests.gpu.serving import as_a_host


@pytest.fixture
def indices(monkeypatch):
    if torch.cuda.device_count() > 1:
        return [0, 1]
    hosts = itertools.count()
    monkeypatch.setattr(ranks, "Worker", lambda given: Worker(given | as_a_host(next(hosts))))
    return [0, 0]


@pytest.fixture
def pair(indices):
    with contextlib.closing(ranks.Ranks(list(map(probe.device, indices)), {})) as both:
        both.start(probe.start)
        yield both


def test_the_link_check_finds_working_links_in_30_seconds(indices):
    started = time.monotonic()
    links = check.check(indices, probe)
    seconds = time.monotonic() - started
    print(f"{seconds:.1f} s:", links.as_json())
    assert links.verdict in (result.SOUND, result.ABSENT) and seconds < 30
    assert all(card["name"] and card["generation"] for card in links.cards)


def test_bench_times_both_all_reduces(pair):
    rows = pair.together(timing.time_both, [1, 513], 7168, seconds=120)
    assert [row["int8_error"] < 0.01 for row in rows] == [True, True], rows


def replay_with_other_inputs(device, rank, count, meeting):
    probe.join(device, rank, count, meeting)
    wires = int8.Wires(count, dist.all_to_all_single, dist.all_gather_into_tensor)
    x = torch.ones(333, 7168, dtype=torch.bfloat16, device=device)
    out, graph = int8.all_reduce(x, wires, torch.empty_like(x)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        int8.all_reduce(x, wires, out)
    errors = []
    for seed in range(3):
        x.normal_(generator=torch.Generator(device).manual_seed(seed * count + rank))
        x[:, 77] *= 1000
        graph.replay()
        everyones, exact = out.new_empty(count, *out.shape), x.float()
        dist.all_gather_into_tensor(everyones, out)
        dist.all_reduce(exact)
        assert (everyones == int8.all_reduce(x, wires, torch.empty_like(x))).all()
        errors.append(((out - exact)[:, 128:].norm() / exact[:, 128:].norm()).item())
    return errors


def test_a_graph_gives_every_rank_the_bits_of_an_eager_call(pair):
    errors = pair.together(replay_with_other_inputs, seconds=120)
    assert isinstance(errors, list) and max(errors) < 0.01, errors
