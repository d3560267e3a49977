"""A dense layer that an engine has laid out for CUTLASS or FlashInfer, shared by batch size."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.core.formats import NVFP4
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Calibrated
from sm12x_plugin.engines.repacking import fake_linear
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.dtypes import from_swizzled
from sm12x_plugin.runtime.op import traced_only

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


class Nvfp4Op:
    """One op for our kernel and an engine's, as it compiles one graph for every batch size.

    `stock` takes the scales, the input's divisor, alpha, the input and the weight.
    """

    def __init__(
        self, name: str, plans: CheckedPlans, baseline: Baseline, stock: Callable[..., torch.Tensor]
    ) -> None:
        self._plans, self._baseline, self._stock = plans, baseline, stock
        self.run = traced_only(name, self._linear, fake_linear)

    def try_ours(
        self,
        call: LinearArgs,
        input_divisor: torch.Tensor,
        alpha: torch.Tensor,
        largest_input: float | None = None,
    ) -> torch.Tensor | None:
        stock = functools.partial(self._stock, call.weight_scale, input_divisor, alpha)
        return try_linear(self._plans, self._baseline, stock, call, call.x.dtype, largest_input)

    def _linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        global_scale: torch.Tensor,
        input_divisor: torch.Tensor,
        alpha: torch.Tensor,
    ) -> torch.Tensor:
        call = LinearArgs(x, weight, scale, NVFP4, global_scale=global_scale)
        out = self.try_ours(call, input_divisor, alpha)
        return self._stock(scale, input_divisor, alpha, x, weight) if out is None else out
