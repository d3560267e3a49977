"""A dense layer that an engine has laid out for CUTLASS or FlashInfer, shared by batch size."""

from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Calibrated
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.dtypes import from_swizzled

# The swizzled scales of this many rows lie one stride apart.
_MOST_QUANTIZED_ROWS = 32


def try_linear(
    plans: CheckedPlans,
    baseline: Baseline,
    flashinfer: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    call: LinearArgs,
    dtype: torch.dtype,
    largest_input: float | None = None,
) -> torch.Tensor | None:
    """`call` has FlashInfer's scales. `flashinfer` takes a 16-bit input and a weight."""
    x, weight = call.x.flatten(0, -2), call.weight
    ours = call._replace(
        x=x, weight_scale=from_swizzled(call.weight_scale, len(weight)), x_scale=None
    )

    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        return flashinfer(batch.x[:, 0], weights.weight[0])

    out: Any = None
    if call.x_scale is None:
        out = plans.try_linear(ours, dtype, baseline, Calibrated(rival, largest_input))
    elif 0 < len(x) <= _MOST_QUANTIZED_ROWS:
        # The race with a 16-bit input decides for this one too.
        x_scale = from_swizzled(call.x_scale, len(x))[0, 0, : len(x)]
        out = plans.try_linear(ours._replace(x_scale=x_scale), dtype, baseline)
    return None if out is None else out.view(*call.x.shape[:-1], len(weight))
