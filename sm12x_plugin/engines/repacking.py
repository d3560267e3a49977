"""A dense layer whose engine kernel repacks it, so that the faster kernel gets all of it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.core.formats import FORMATS, WeightFormat
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Rival
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.runtime.op import traced_only

# Of an engine's kernel object: its step after loading, and its product.
Process = Callable[[Any, Any], None]
Apply = Callable[[Any, Any, torch.Tensor], torch.Tensor]


def processed_copy(kernel: Any, layer: Any, process: Process, weight: torch.Tensor) -> Any:
    """Return copies of the kernel and of a layer with this weight, as the engine processes them."""
    twin, its_kernel = copy.copy(layer), copy.copy(kernel)
    twin._buffers, twin._parameters = dict(layer._buffers), {"bias": None}
    for name, tensor in (layer._parameters | {"weight": weight}).items():
        if name != "bias" and tensor is not None:
            twin._parameters[name] = torch.nn.Parameter(tensor.clone(), requires_grad=False)
    process(its_kernel, twin)
    return its_kernel, twin


def rival_on_copies(kernel: Any, layer: Any, process: Process, apply: Apply) -> Rival:
    """For the race, which must leave the layer as it was loaded."""

    @functools.cache
    def repacked(weight: torch.Tensor) -> tuple[Any, Any]:
        return processed_copy(kernel, layer, process, weight[0])

    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        return apply(*repacked(weights.weight), batch.x[:, 0])

    return rival


def one_token(layer: Any, format: WeightFormat, global_scale: torch.Tensor | None) -> LinearArgs:
    """A layer is proven as it loads, because an engine's warm-up may never call it."""
    x = layer.weight.new_zeros(
        1, format.columns_in(layer.weight.shape[1]), dtype=layer.params_dtype
    )
    return LinearArgs(x, layer.weight, layer.weight_scale, format, global_scale=global_scale)


def fake_linear(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    dtype = rest[-1] if isinstance(rest[-1], torch.dtype) else x.dtype
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def whole_layer_op(name: str, plans: CheckedPlans) -> Callable[[LinearArgs], torch.Tensor]:
    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        global_scale: torch.Tensor | None,
        format: str,
        weight_only: bool,
    ) -> torch.Tensor:
        as_loaded = FORMATS[format]._replace(weight_only=weight_only)
        call = LinearArgs(x, weight, scale, as_loaded, global_scale=global_scale)
        out = plans.try_linear(call, x.dtype, None)
        assert out is not None  # With no kernel to fall back on, it raises instead.
        return out

    op = traced_only(name, linear, fake_linear)

    def apply(call: LinearArgs) -> torch.Tensor:
        out = op(*call[:3], call.global_scale, call.format.name, call.format.weight_only)
        return out if call.bias is None else out + call.bias

    return apply
