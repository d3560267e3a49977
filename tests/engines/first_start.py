"""Two real processes on gloo take an engine's NVFP4 experts through a first start.

The engine's process groups, loader and layer are real, as is FlashInfer's autotuner, whose every
call is a collective while it tunes. The clock is made up, and the reference stands in for both
GPU kernels. Each rank has a cache folder of its own, as on two hosts.
"""

import logging
import os
import time
from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.autotune import group
from sm12x_plugin.autotune.bind import _Binding
from sm12x_plugin.core import tuning
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.device import device_of
from tests.measuring import fake_race
from tests.support import fp4_kernels
from tests.support.ranks import on_ranks
from tests.support.tunings import path_here, record

SHAPE, SIZES = MoeSpec(2, 2, 128, 64), (1, 2, 4)
_OPS = "trtllm::fused_moe::gemm1", "trtllm::fused_moe::gemm2"
# What differs on the second rank, the batch sizes that both then give our kernels, and the timings
# that the first stores.
CASES = {
    "its clock and its stored timing": ([1, 4], 1),
    "its kernels disagree": ([], 0),
    "it stalls": ([1, 2, 4], 0),
    "its settings": ([], 0),
    "its experts have two global scales": ([1, 2, 4], 0),
}


def assert_the_ranks_act_as_one(engine, case, folder):
    """Each engine's test_ranks.py defines its `engine`, which loads one of `shares` of a layer."""
    first, second = on_ranks(2, lambda rank: _start(engine, case, folder, rank))
    ours, timings = CASES[case]
    assert first.ours == second.ours == ours
    assert first.tuned == second.tuned == ([] if "scales" in case else [SIZES[-1]])
    assert first.timings == timings and second.timed == []
    assert first.timed == ([4, 2, 1] if timings else [])
    assert not first.timed_before_tuning
    if case == "it stalls":
        (line,) = first.warnings + second.warnings
        assert "rank 1 took over 1 s" in line


def _start(engine, case, folder, rank):
    from flashinfer import autotuner

    patch, is_odd = pytest.MonkeyPatch(), rank == 1
    os.environ["SM12X_CACHE_DIR"] = str(folder / f"host-{rank}")
    device_of.cache_clear()
    shape = SHAPE._replace(inner=SHAPE.inner * engine.shares)
    whole, batch = fp4_kernels.experts_case(shape, SIZES[-1], not (is_odd and "scales" in case))
    clock, ours, tuned, warnings = fake_race(patch), [], [], []
    clock.theirs = lambda tokens: 5.0 if (tokens == 2) != is_odd else 20.0
    if is_odd and case == "its clock and its stored timing":
        record(whole.spec(2)._replace(inner=SHAPE.inner), engine.baseline, (4, 4))
    if is_odd and case == "its settings":
        os.environ["SM12X_DISABLE"] = "dependent-launch"
    if case == "it stalls":
        patch.setattr(group, "SECONDS_TO_WAIT", 1.0)
        compare = _Binding._why_baseline_disagrees
        patch.setattr(
            _Binding, "_why_baseline_disagrees", lambda p: time.sleep(3 * is_odd) or compare(p)
        )

    def our_kernel(layer, batch, out, plan, memory=None):
        ours.append(len(batch.x))
        return out.copy_(reference_moe(layer, batch, plan))

    def flashinfers_kernel(**call):
        tuner = autotuner.AutoTuner.get()
        if tuner.is_tuning_mode:
            tuned.append(len(call["input"]))
            for op in _OPS:
                tuner.choose_one(op, [object()], autotuner.TuningConfig(), [call["input"]])
        (out,) = fp4_kernels.Kernels().experts(**call)
        return [out.mul_(2 if is_odd and case == "its kernels disagree" else 1)]

    def run(tokens):
        ours.clear()
        engine.forward(layer, batch._make(rows[:tokens] for rows in batch))
        return tokens in ours

    def autotune():
        autotuner.set_autotune_process_group(process_group)
        # No tactic is profiled without a card, but the ranks meet at every call all the same.
        with autotuner.autotune(True, skip_ops=set(_OPS)):
            run(SIZES[-1])
        autotuner.set_autotune_process_group(None)
        return list(clock.sizes)

    patch.setattr(moe_op, "execute", our_kernel)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    engine.use_kernel(patch, flashinfers_kernel)
    process_group = engine.join(patch, rank, warnings)
    layer = engine.load(whole)
    timed_before_tuning = engine.warm_up(run, autotune)
    return SimpleNamespace(
        ours=[tokens for tokens in SIZES if run(tokens)],
        tuned=tuned,
        timed=clock.sizes,
        timed_before_tuning=timed_before_tuning,
        timings=len(tuning.read(path_here()).timings),
        warnings=warnings,
    )


def keeping_warnings(logger_name, warnings):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger(logger_name).addHandler(handler)
