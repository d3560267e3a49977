"""The race chooses attention's prefetch, and later starts use what it chose."""

from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.autotune import card, timing
from sm12x_plugin.autotune.layer_bench import LayerBench
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.device import device_of
from tests.layers import DEVICE
from tests.support.attention import small

OP = AttentionOp.of(small("v4-0", heads=2))
PLAN = OP.schedule(device_of(DEVICE))[0][1]


def race(monkeypatch, cost):
    """`cost` is a call's time by its MiB of prefetch. The baseline takes 100."""

    def microseconds(call):
        plans = []
        with monkeypatch.context() as patch:
            patch.setattr(AttentionOp, "run", lambda *arguments: plans.append(arguments[3]))
            call()
        return cost(plans[0].prefetch) if plans else 100.0

    def in_turns(turns):
        return [[microseconds(calls[0])] * 9 for calls in turns]

    clock = SimpleNamespace(in_turns=in_turns, is_shared=lambda: False)
    monkeypatch.setattr(card, "Clock", lambda _: clock)
    bench = LayerBench(OP, DEVICE, cold=False)
    with torch.no_grad():
        return timing.race(bench, lambda _: PLAN, bench.kernel_of(OP.reference), Baseline("x"), [2])


@pytest.mark.parametrize(
    ("cost", "chosen"),
    [
        (lambda mib: 50.0 + abs(mib - 16), 16),
        (lambda mib: 50.0 + mib, 0),
        (lambda mib: 50.0 - mib / 100, 0),
    ],
    ids=["it pays", "it costs", "it gains too little"],
)
def test_the_fastest_budget_is_timed_and_stored(monkeypatch, cost, chosen):
    found = race(monkeypatch, cost)
    assert found.knobs == {"prefetch": chosen} and found.plugin_microseconds == [cost(chosen)]


def test_a_file_sets_only_what_a_race_could_have_chosen():
    assert timing.with_knobs(OP, PLAN, {"prefetch": 32, "keys": 4}) == PLAN._replace(prefetch=32)
    assert timing.with_knobs(OP, PLAN, {"prefetch": 2**40}) == PLAN
