"""Run a validated call under a plan, and compile ahead for the batch sizes still to come."""

from collections.abc import Hashable

import torch

from sm12x_plugin.linear.args import LinearArgs, group_stride
from sm12x_plugin.linear.pipeline import launches
from sm12x_plugin.linear.plan import Plan, reachable_plans
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.launch import alignment, on_device

_warm: set[Hashable] = set()


def execute(call: LinearArgs, out: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Any plan gives the right result for any batch that is not empty. `out` aliases nothing."""
    with on_device(out.device):
        for launch in launches(call, out, plan, device_of(out.device)):
            launch.run()
    return out


def warm_up(call: LinearArgs, out: torch.Tensor) -> None:
    """Compile every plan for calls like this one, unless that has been done. Launches nothing."""
    key = signature(call, out)
    if key in _warm:
        return
    device = device_of(out.device)
    # Two tokens have the strides of them all, and need next to no scratch.
    few = call.first_tokens(2)
    with on_device(out.device):
        for plan in reachable_plans(call.shape, device):
            for launch in launches(few, out[:2], plan, device):
                launch.compile()
    _warm.add(key)


def signature(call: LinearArgs, out: torch.Tensor) -> Hashable:
    """Equal for calls that run the same compiled kernels, whatever their batch size."""
    return (
        tuple((t.dtype, t.shape, t.stride()) for t in (call.weight, call.weight_scale)),
        tuple(None if t is None else t.dtype for t in (call.x_scale, call.bias, call.row_scale)),
        tuple((t.dtype, alignment(t), group_stride(t) % 16 == 0) for t in (call.x, out)),
        (call.block, out.device, alignment(call.weight)),
    )
