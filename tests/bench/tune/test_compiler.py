"""The real pool, building for a card that is not here."""

import contextlib
import os

import pytest

from sm12x_plugin.bench.tune.compiler import Compiler
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.device import describe
from tests.support.plans import plan_for


@pytest.mark.exhaustive
def test_it_fills_tritons_cache_and_survives_a_plan_that_does_not_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    device, good = describe((12, 0), 188, "3.8.0"), []
    for layer in (MoeSpec(256, 8, 7168, 256), LinearSpec(2112, 7168)):
        good.append((layer, plan_for(layer, 1, device)))
    broken = good[1][0], good[1][1]._replace(n=3)
    with contextlib.closing(Compiler(device)) as compiler:
        *sizes, failure = compiler.build_all([*good, broken])
    assert "power of 2" in failure.reason
    for (layer, plan), shared in zip(good, sizes, strict=True):
        assert 0 < plan.stage_bytes(layer) <= shared <= 101_376
    built = {path.stem for path in tmp_path.glob("*/*.cubin")}
    assert built >= {"decode_gate_up_kernel", "decode_down_kernel", "linear_kernel"}
