"""For the commands that time kernels: a card whose clock is made up, and an engine for it."""

import pickle
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from sm12x_plugin.bench import card, floor, gpu_runner, layer_bench, ops, workload
from sm12x_plugin.bench.worker import Failure, one_line
from tests.layers import DEVICE
from tests.support.checkpoints import write_config

CARD = card.Card("A card", (12, 0), 4, 101_376, 2**16, triton.__version__)


def small_model(folder, scheme="block", **changes):
    """Experts, and with blocks a shared expert's two projections."""
    sizes = dict(hidden_size=256, moe_intermediate_size=64, first_k_dense_replace=0)
    sizes |= dict(n_routed_experts=8, num_experts_per_tok=2, num_attention_heads=None)
    return str(write_config(folder / "model", scheme, **sizes | changes))


class InThisProcess:
    """A Worker that sees the tests' patches."""

    def __init__(self, environment):
        pass

    def call(self, function, *args, seconds=0):
        try:
            return function(*pickle.loads(pickle.dumps(args)))
        except Exception as error:
            return Failure(one_line(error))

    def close(self):
        pass


def fake_card(monkeypatch):
    """Kernels run where the other tests' do. Set `cost` to say how long a plan takes."""
    clock = SimpleNamespace(cost=lambda plan: 100.0, timed=[], engines=[])

    def microseconds(run, inputs, rest=0):
        """Our kernels are not run. Anything else is, and takes 200."""
        plans = []
        with (
            mock.patch.object(ops.op, "execute", lambda *call: plans.append(call[-1])),
            mock.patch.object(ops.linear_execute, "execute", lambda *call: plans.append(call[-1])),
        ):
            run(inputs[0])
        clock.timed += plans
        return clock.cost(*plans) if plans else 200.0

    monkeypatch.setattr(card, "microseconds", microseconds)
    monkeypatch.setattr(card, "why_not_the_gpu", lambda: None)
    monkeypatch.setattr(card, "torch_device", lambda: DEVICE)
    monkeypatch.setattr(card, "describe", lambda: CARD)
    monkeypatch.setattr(floor, "_WORDS", 2**15)
    monkeypatch.setattr(floor, "_SIDE", 64)
    monkeypatch.setattr(gpu_runner, "Worker", InThisProcess)
    monkeypatch.setattr(layer_bench, "_current", {})
    monkeypatch.setattr(workload, "installed_engines", lambda: clock.engines)
    return clock


class TorchEngine:
    """An engine's `peers` whose kernels are the reference. tests/engines has the real ones."""

    NAME, PACKAGE, __name__ = "Torch", "torch", __name__

    def __init__(self, *backends):
        self.backends = self.displaced = lambda layer: backends


def load(layer, copies, backend):
    if backend == "refused":
        raise ValueError("it needs\nanother card")
    case = ops.case_of(layer)

    def kernel_on(weights):
        def run(batch):
            if backend == "crashes":
                raise RuntimeError("illegal instruction")
            out = case.reference(weights, batch)
            return torch.zeros_like(out) if backend == "wrong" else out

        return run

    return f"{backend} kernel", [kernel_on(weights) for weights in copies]
