"""Sends the calls of a dense layer, in any format, to our kernels or to the baseline."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sm12x_plugin.autotune.bind import BoundLayer, CannotRunError, EngineKernel, Offer, bind
from sm12x_plugin.autotune.server import Server
from sm12x_plugin.core.formats import Layout, WeightFormat
from sm12x_plugin.ops.linear import op as linear
from sm12x_plugin.ops.linear.args import Batch, LinearArgs
from sm12x_plugin.ops.linear.validate import validate
from sm12x_plugin.policy.decide import Baseline, has_fallback
from sm12x_plugin.runtime.custom_op import custom_op
from sm12x_plugin.runtime.dtypes import from_swizzled, view_scales

# The swizzled scales of an input with this many rows lie one stride apart.
_MOST_SWIZZLED_ROWS = 32
# By key. A compiled graph holds only the key, and passes all tensors at each call.
_layers: dict[str, "DenseLayer"] = {}


def bind_linear(
    server: Server,
    call: LinearArgs,
    dtype: torch.dtype,
    baseline: Baseline | None,
    kernel: EngineKernel | None = None,
    largest_input: float | None = None,
) -> BoundLayer:
    """Return the bound layer for calls like this one, whose results have `dtype`."""
    if (layer := server.layers.get(key := (linear.signature(call, dtype), baseline))) is not None:
        return layer

    def describe() -> linear.LinearOp:
        validate(call, None, may_be_packed=True)
        return linear.LinearOp(call.as_grouped(), dtype)

    offer = Offer(describe, call.format, baseline, kernel, largest_input)
    return bind(server, key, offer, call.x, _tokens(call))


def try_linear(
    server: Server,
    call: LinearArgs,
    dtype: torch.dtype,
    baseline: Baseline | None,
    kernel: EngineKernel | None = None,
    out: Tensor | None = None,
) -> Tensor | None:
    """Run a call on our kernels, or return None if the baseline is to. `out` is contiguous."""
    if not (tokens := _tokens(call)):
        return call.new_output(dtype) if out is None else out
    layer = bind_linear(server, call, dtype, baseline, kernel)
    if (plan := layer.plan_for(call.x, tokens)) is None:
        if not has_fallback(call.format, baseline):
            raise CannotRunError(layer.why, "linear")
        return None
    out, grouped = call.new_output(dtype) if out is None else out, call.as_grouped()
    linear.execute(grouped, out.view(tokens, grouped.x.shape[1], -1), plan)
    return out


@dataclass
class DenseLayer:
    """A kind of dense layer, as one torch op: an engine compiles one graph for every batch size.

    A layer's `tensors` are its weight, its scales, NVFP4's global scale, and any others that the
    baseline needs.
    """

    server: Server
    format: WeightFormat
    baseline: Baseline | None
    # The baseline's product of x, x's scales, a bias and the tensors, if it can read those.
    kernel: Callable[..., Tensor] | None
    # The result's dtype, where the input comes in FP8.
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        backend = self.baseline and self.baseline.backend
        self.key = f"{self.format} beside {backend}, to {self.dtype}"
        _layers[self.key] = self

    def __call__(
        self,
        x: Tensor,
        tensors: list[Tensor],
        x_scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return _dense_op(x, tensors, x_scale, bias, self.key)
        # An eager call goes around torch's dispatcher, which would double its cost.
        return self.run(x, tensors, x_scale, bias)

    def run(
        self, x: Tensor, tensors: list[Tensor], x_scale: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if (call := self._as_ours(x, tensors, x_scale, bias)) is not None:
            dtype = self.result_dtype(x, x_scale)
            out = try_linear(self.server, call, dtype, self.baseline, self._raced(call, tensors))
            if out is not None:
                return out if x.dim() == call.x.dim() else out.unflatten(0, x.shape[:-1])
        assert self.kernel is not None
        return self.kernel(x, x_scale, bias, *tensors)

    def as_read(self, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return a layer's weight, and its scales in the form that our kernels take."""
        layout = self.baseline and self.baseline.layout
        return tensors[0], view_scales(layout, self.format, tensors[0], tensors[1])

    def result_dtype(self, x: Tensor, x_scale: Tensor | None) -> torch.dtype:
        return x.dtype if x_scale is None else self.dtype

    def bind(
        self,
        tensors: list[Tensor],
        is_quantized: bool = False,
        kernel: EngineKernel | None = None,
        largest_input: float | None = None,
    ) -> BoundLayer:
        """Bind a layer that has loaded, because an engine's warm-up may never call it."""
        weight, scale, *_ = tensors
        x = weight.new_zeros(1, self.format.columns_in(weight.shape[1]), dtype=self.dtype)
        x_scale = scale.new_ones(1, scale.shape[1]) if is_quantized else None
        call = self._as_ours(x.to(weight.dtype) if is_quantized else x, tensors, x_scale, None)
        assert call is not None
        kernel = kernel or self._raced(call, tensors)
        return bind_linear(self.server, call, self.dtype, self.baseline, kernel, largest_input)

    def _as_ours(
        self, x: Tensor, tensors: list[Tensor], x_scale: Tensor | None, bias: Tensor | None
    ) -> LinearArgs | None:
        """Return a call as our op takes it, or None if that cannot read the input's scales."""
        if self.baseline and self.baseline.layout is Layout.SWIZZLED:
            x = x.flatten(0, -2)
            if x_scale is not None:
                if not 0 < len(x) <= _MOST_SWIZZLED_ROWS:
                    return None
                x_scale = from_swizzled(x_scale, len(x))[0, 0, : len(x)]
        global_scale = tensors[2] if self.format.is_nvfp4 else None
        return LinearArgs(x, *self.as_read(tensors), self.format, x_scale, bias, None, global_scale)

    def _raced(self, call: LinearArgs, tensors: list[Tensor]) -> EngineKernel | None:
        """Return the baseline as the race calls it. A swizzled FP8 input goes by a 16-bit one's."""
        kernel, is_quantized = self.kernel, call.x_scale is not None
        if kernel is None or self.baseline is None or (is_quantized and call.is_swizzled):
            return None

        def on_a_copy(weights: LinearArgs, batch: Batch) -> Tensor:
            x_scale = None if batch.x_scale is None else batch.x_scale[:, 0]
            return kernel(batch.x[:, 0], x_scale, call.bias, weights.weight[0], *tensors[1:])

        return on_a_copy


def _tokens(call: LinearArgs) -> int:
    groups = call.weight.shape[0] if call.weight.dim() > 2 else 1
    return call.x.numel() // max(1, call.x.shape[-1] * groups)


def _fake(
    x: Tensor, tensors: list[Tensor], x_scale: Tensor | None, bias: Tensor | None, key: str
) -> Tensor:
    size = *x.shape[:-1], tensors[0].shape[-2]
    return x.new_empty(size, dtype=_layers[key].result_dtype(x, x_scale))


def _run(
    x: Tensor, tensors: list[Tensor], x_scale: Tensor | None, bias: Tensor | None, key: str
) -> Tensor:
    return _layers[key].run(x, tensors, x_scale, bias)


_SCHEMA = (
    "dense_layer(Tensor x, Tensor[] tensors, Tensor? x_scale, Tensor? bias, str key) -> Tensor"
)
_dense_op = custom_op(_SCHEMA, _run, _fake)
