"""Cold weights, routing and the floor."""

import pytest
import torch

from sm12x_plugin.autotune import card, timing
from sm12x_plugin.autotune.layer_bench import bench_for
from sm12x_plugin.bench.floor import Peaks
from sm12x_plugin.core.formats import FP8_BLOCK
from sm12x_plugin.core.spec import ROUTINGS
from sm12x_plugin.ops.base import Work
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe import routes
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.measuring import CARD, fake_card

EXPERTS = MoeSpec(64, 2, 128, 128)
EXPERT_BYTES = 3 * (128 * 128 + 4)


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    fake_card(monkeypatch)
    monkeypatch.setattr(card, "describe", lambda *_: CARD._replace(l2_bytes=16 * EXPERT_BYTES))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_no_expert_is_read_again_until_the_others_have_been(routing):
    batches = bench_for(EXPERTS).batches(4, routing)
    used = [batch.topk_ids.unique() for batch in batches]
    for first in range(len(used) - 8):  # Eight batches have at most 64 routes.
        assert torch.cat(used[first : first + 8]).bincount().max() == 1
    reads = torch.cat(used).tolist()
    assert all(abs(reads.count(expert) - len(reads) / 64) < 1 for expert in range(64))
    assert all(len(set(row)) == 2 for batch in batches for row in batch.topk_ids.tolist())


def test_skewed_routing_has_a_few_busy_experts():
    def busiest(routing):
        return bench_for(EXPERTS).batches(2048, routing)[0].topk_ids.flatten().bincount().max() / 64

    assert busiest("uniform") < 1.6 and busiest("skewed") > 8


def test_routing_like_a_models_has_the_overlaps_that_the_docs_state():
    ids = routes.draw("model", 6000, 256, 6, torch.Generator().manual_seed(0))
    chosen = torch.zeros(6000, 256).scatter(1, ids, 1).view(-1, 6, 256)
    neighbours = (chosen[:, 1:] * chosen[:, :-1]).sum(2).mean() / 6
    strangers = (chosen[1:] * chosen[:-1]).sum(2).mean() / 6
    assert neighbours == pytest.approx(0.26, abs=0.02)
    assert strangers == pytest.approx(1.6 * 6 / 256, rel=0.1)
    assert chosen.amax(1).sum(1).mean() == pytest.approx(23, abs=1)


def test_the_race_and_tune_route_like_a_model():
    bench = bench_for(EXPERTS)
    seen = []
    timing.time_kernels(bench, [bench.kernel_of(lambda _, batch: seen.append(batch))], 6)
    assert seen[0] is bench.batches(6, "model")[0]


def test_a_layer_smaller_than_l2_is_timed_over_copies():
    bench, used = bench_for(LinearSpec(128, 128)), []
    assert len({copy.weight.data_ptr() for copy in bench.copies}) == 2 * 16 * 3
    for call in bench.calls([lambda _, n=n: used.append(n) for n in range(96)], 1, ""):
        call()
    assert used[-96:] == list(range(96))


def test_ue8m0_scales_are_powers_of_two():
    ue8m0 = FP8_BLOCK._replace(scale="ue8m0")
    experts, dense = (
        bench_for(layer._replace(format=ue8m0)) for layer in (EXPERTS, LinearSpec(256, 256))
    )
    for scale in (experts.copies[0].w2_scale, dense.copies[0].weight_scale):
        assert (scale.frexp().mantissa == 0.5).all()


def test_the_floor_is_the_slower_of_reading_and_multiplying():
    work = bench_for(EXPERTS).work(1, "uniform")
    assert work == Work(2 * EXPERT_BYTES, 2 * 128 * 2, 2 * 2 * 3 * 128 * 128)
    grouped = bench_for(LinearSpec(128, 256, groups=2)).work(3, "uniform")
    assert grouped == Work(2 * (128 * 256 + 8), 3 * 2 * 384 * 2, 2 * 3 * 2 * 128 * 256)
    assert Peaks(1e6, 1e6).microseconds(work) == pytest.approx(work.operations)
    for rate in (1e9, None):
        assert Peaks(1e6, rate).microseconds(work) == pytest.approx(
            work.weight_bytes + work.activation_bytes
        )
