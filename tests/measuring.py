"""For the commands that time kernels: a card whose clock is made up, and an engine for it."""

import pickle
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from sm12x_plugin import ops
from sm12x_plugin.autotune import card, layer_bench, server
from sm12x_plugin.bench import floor, gpu_runner, workload
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.formats import Layout
from sm12x_plugin.core.worker import failure_of
from sm12x_plugin.engines.base import Backend, Engine, always
from sm12x_plugin.ops.base import op_for, tensors_in
from sm12x_plugin.ops.linear import op as linear_op
from sm12x_plugin.ops.moe import op as moe_op
from sm12x_plugin.ops.moe_block import op as block_op
from sm12x_plugin.ops.table import TableOp
from sm12x_plugin.policy.decide import Baseline
from tests.layers import DEVICE
from tests.support.checkpoints import write_config

# With so small an L2, no layer is copied, and the interpreter runs no copy for a warm-up.
CARD = Card((12, 0), triton.__version__, "A card", 4, 101_376, 2**12)


def small_model(folder, format="block", **changes):
    """Experts, and with blocks a shared expert's two projections."""
    sizes = dict(hidden_size=256, moe_intermediate_size=64, first_k_dense_replace=0)
    sizes |= dict(n_routed_experts=8, num_experts_per_tok=2, num_attention_heads=None)
    return str(write_config(folder / "model", format, **sizes | changes))


class InThisProcess:
    """A Worker that sees the tests' patches."""

    def __init__(self, environment):
        pass

    def call(self, function, *args, seconds=0):
        try:
            return function(*pickle.loads(pickle.dumps(args)))
        except Exception as error:
            return failure_of(error)

    def close(self):
        pass


def fake_card(monkeypatch):
    """Kernels run where the other tests' do. Set `cost` to say how long a plan takes."""
    clock = SimpleNamespace(cost=lambda plan: 100.0, timed=[], engines=[], is_busy=False)

    def microseconds(call):
        """Our kernels are not run. Anything else is, and takes 200."""
        plans = []
        with (
            mock.patch.object(moe_op, "execute", lambda *call: plans.append(call[3])),
            mock.patch.object(block_op, "execute", lambda *call: plans.append(call[3])),
            mock.patch.object(linear_op, "execute", lambda *call: plans.append(call[2])),
            mock.patch.object(TableOp, "run", lambda *call: plans.append(call[3])),
        ):
            call()
        clock.timed += plans
        return clock.cost(*plans) if plans else 200.0

    def in_turns(turns):
        return [[microseconds(calls[0])] * 9 for calls in turns]

    racing = SimpleNamespace(in_turns=in_turns, is_shared=lambda: clock.is_busy)
    monkeypatch.setenv("SM12X_DISABLE", "race")
    monkeypatch.setattr(card, "Clock", lambda device: racing)
    monkeypatch.setattr(card, "why_not_the_gpu", lambda: None)
    monkeypatch.setattr(card, "torch_device", lambda: DEVICE)
    monkeypatch.setattr(card, "describe", lambda *_: CARD)
    monkeypatch.setattr(floor, "_WORDS", 2**15)
    monkeypatch.setattr(floor, "_SIDE", 64)
    monkeypatch.setattr(gpu_runner, "Worker", InThisProcess)
    monkeypatch.setattr(layer_bench, "_current", {})
    monkeypatch.setattr(workload, "installed_engines", lambda: clock.engines)
    return clock


class TorchEngine(Engine):
    """An engine whose kernels are the reference. tests/engines has the real ones."""

    def __init__(self, *names):
        families = "fp8 mxfp8 mxfp4 mxfp6 nvfp4 unquantized"
        rows = [
            Backend(op, families, name, None if op == "moe" else Layout.AS_LOADED, always)
            for op in ops.registry()
            for name in names
        ]
        kernels = {name: Baseline(name, requantizes=name == "lossy") for name in names}
        super().__init__("Torch", "torch", (), {}, kernels, rows)

    def __reduce__(self):
        return TorchEngine, tuple(self.kernels)

    def version(self):
        return "1.0"

    def load_layer(self, spec, copies, backend):
        return load(spec, copies, backend)


def load(layer, copies, backend):
    if backend == "refused":
        raise ValueError("it needs\nanother card")
    case = op_for(layer)

    def kernel_on(weights):
        def run(batch):
            if backend == "crashes":
                raise RuntimeError("illegal instruction")
            out = case.reference(weights, batch)
            return torch.zeros_like(out) if backend == "wrong" else out

        return run

    return [(f"{backend} kernel", kernel_on(weights)) for weights in copies]


def fake_race(monkeypatch):
    """A card on which layers race. Set `ours` and `theirs`, which are functions of the tokens."""
    clock = SimpleNamespace(ours=lambda _: 10.0, theirs=lambda _: 20.0, is_busy=False, sizes=[])

    class Clock:
        def __init__(self, device):
            self.is_shared = lambda: clock.is_busy

        def in_turns(self, turns):
            clock.sizes.append(tokens := len(tensors_in(turns[0][0].args[-1])[0]))
            return [[cost(tokens) for _ in range(9)] for cost in (clock.ours, clock.theirs)]

    monkeypatch.delenv("SM12X_DISABLE", raising=False)
    monkeypatch.setattr(card, "Clock", Clock)
    monkeypatch.setattr(card, "why_not_the_gpu", lambda: None)
    monkeypatch.setattr(card, "torch_device", lambda: DEVICE)
    monkeypatch.setattr(card, "describe", lambda *_: CARD._replace(l2_bytes=1))
    monkeypatch.setattr(layer_bench, "_current", {})
    monkeypatch.setattr(server, "Worker", InThisProcess)
    return clock
