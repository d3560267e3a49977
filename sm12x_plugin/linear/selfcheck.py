"""Compare each kernel variant with the reference, on the card that is about to run it."""

import functools

import torch

from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.linear.op import execute
from sm12x_plugin.linear.plan import Plan, reachable_plans
from sm12x_plugin.linear.reference import reference_linear
from sm12x_plugin.linear.synthetic import exact_call
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.verify.selfcheck import CheckReport


def audit(
    call: LinearArgs,
    dtype: torch.dtype,
    plans: list[Plan] | None = None,
    device: torch.device | None = None,
) -> CheckReport:
    """Compile and check these variants, or else all that the call can reach, on made-up values."""
    device = device or call.x.device
    plans = plans or reachable_plans(call.shape, device_of(device))
    # Each plan gets a full tile of tokens and a partial one.
    probe = exact_call(call, max(p.m for p in plans) + 1, torch.Generator(device).manual_seed(0))
    expected, result = reference_linear(probe, dtype), CheckReport([], {})
    for plan in plans:
        run = functools.partial(_run, probe.first_tokens(plan.m + 1), dtype)
        result.judge(plan, run, expected[: plan.m + 1])
    return result


def _run(call: LinearArgs, dtype: torch.dtype, plan: Plan) -> torch.Tensor:
    return execute(call, call.new_output(dtype).fill_(torch.nan), plan)
