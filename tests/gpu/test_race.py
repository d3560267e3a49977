"""The race with the card's own clock, and faults that really end a CUDA context. Run them alone."""

import contextlib
import subprocess
import sys

import pytest
import torch

from sm12x_plugin.autotune.experts import try_experts
from sm12x_plugin.autotune.server import Serving
from sm12x_plugin.bench import check
from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import Layout
from sm12x_plugin.core.worker import Worker
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy.decide import Baseline
from tests.layers import call, normal_case
from tests.support.servers import PlainServer
from tests.support.tunings import path_here

SHAPE = MoeSpec(64, 4, 2048, 256)
THEIRS = Baseline(
    "Theirs", False, requantizes=False, layout=Layout.AS_LOADED, engine="e", backend="b"
)


def slowed(function):
    """By about half a millisecond."""
    return lambda *args: (torch.cuda._sleep(10**6), function(*args))[1]


@pytest.fixture
def start(cache, monkeypatch):
    """Gives whether our kernels run a layer's batches, and the warnings."""
    monkeypatch.setenv("SM12X_DISABLE", "")
    monkeypatch.setenv("SM12X_FORCE", "1")
    layer, batch = normal_case(SHAPE, "block", 4)
    call(layer, batch)

    def start(rival):
        server = PlainServer(Serving(2048), torch.cuda.get_device_capability())
        is_ours = try_experts(server, layer, batch, torch.empty_like(batch.x), THEIRS, rival)
        return is_ours, server.warnings()

    return start


def test_a_rival_slowed_on_purpose_loses_and_the_engine_sees_no_memory_used(start):
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # For cuBLAS's workspace.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.empty(2**26, dtype=torch.uint8, device="cuda")
    peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()
    assert start(slowed(call)) == (True, [])
    assert abs(torch.cuda.max_memory_allocated() - peak) <= 2**21
    assert torch.cuda.memory_reserved() <= reserved


def test_a_kernel_slowed_on_purpose_loses_its_layer(start, monkeypatch):
    monkeypatch.setattr(moe_op, "execute", slowed(moe_op.execute))
    assert start(call) == (False, [])


def test_a_busy_card_gives_no_verdict(start):
    script = "import torch; a = torch.ones(8192, 8192).cuda(); print(flush=True)\nwhile 1: a @ a"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            is_ours, (warning,) = start(call)
        finally:
            other.kill()
    assert is_ours and "another process is busy" in warning and not path_here().exists()


def check_on_a_faulty_card(case, plan):
    """In the worker. One variant writes far out of bounds, and another does not end."""

    def execute(layer, batch, out, plan):
        sound(layer, batch, out, plan)
        if plan.decode and plan.down.early:
            torch.cuda._sleep(10**12)
        if not plan.decode and plan.gate_up.m == 16:
            launch = moe_op.Pipeline(layer, batch, out).launches(plan, check._probe(case).card)[-1]
            launch.arguments["out_stride"] = 2**40
            launch.run()
        return out

    from sm12x_plugin.autotune import faults

    sound, moe_op.execute, faults.HANG_SECONDS = moe_op.execute, execute, 2
    try:
        return check._check(case, plan)
    finally:
        moe_op.execute = sound


def test_check_names_a_variant_that_faults_or_hangs_and_goes_on(cache):
    with contextlib.closing(Worker({})) as worker:

        def on_a_faulty_card(function, *args):
            return worker.call(
                check_on_a_faulty_card if function is check._check else function, *args
            )

        problems, _, count = check._check_case(on_a_faulty_card, check.Case(SHAPE), path_here())
    print(*problems, sep="\n")
    reasons = {f.variant.split("/")[0]: f.reason for f in tuning.read(path_here()).faults}
    assert reasons.keys() == {"moe block decode-early", "moe block prefill-16"} and count > 3
    assert "did not finish" in reasons["moe block decode-early"]
    assert "illegal" in reasons["moe block prefill-16"]
    assert all("SM12X_DISABLE=" in problem for problem in problems)
