"""Finishes loading either engine's microscaled dense layers, for our kernels or beside them."""

import copy
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sm12x_plugin.autotune.dense import DenseLayer
from sm12x_plugin.autotune.server import Server
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.moe.args import MoeWeights
from sm12x_plugin.ops.moe.spec import Activation
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.arguments import UnsupportedValueError

# An engine's kernel object has a step after loading, and a product of a layer and an input.
Process = Callable[[Any, Any], None]
Apply = Callable[..., Tensor]


def load_layer(
    server: Server,
    format: WeightFormat,
    baseline: Baseline,
    method: Any,
    layer: Any,
    process: Process,
    apply: Apply,
    names: Sequence[str],
    largest_input: float | None = None,
) -> Apply | None:
    """Finish loading a microscaled layer. Return our product for it, or None if it has none.

    If our kernels read the baseline's layout, the two share the layer by batch size. Otherwise the
    faster gets all of it. `method` is the engine's kernel object, `process` and `apply` are its
    functions, and `names` are those of the layer's tensors, in the order of `DenseLayer`.
    """

    def tensors_of(layer: Any) -> list[Tensor]:
        return [getattr(layer, name) for name in names]

    layer.sm12x_dense = None
    if baseline.layout:
        shape = layer.weight.shape
        process(method, layer)
        if layer.weight.shape != shape:  # It pads some sizes.
            return None
        kernel = functools.partial(_apply, apply, copy.copy(method), names, layer.params_dtype)
        dense = DenseLayer(server, format, baseline, kernel, layer.params_dtype)
        dense.bind(tensors_of(layer), largest_input=largest_input)
    else:
        # The race has to leave the layer as it was loaded.
        repacked = functools.cache(lambda w: processed_copy(method, layer, process, w[0]))
        dense = DenseLayer(server, format, baseline, None, layer.params_dtype)
        bound = dense.bind(
            tensors_of(layer), kernel=lambda w, batch: apply(*repacked(w.weight), batch.x[:, 0])
        )
        if not bound.is_taken:
            server.leave("this layer", bound.why, bound.level)
            process(method, layer)
            return None
    layer.sm12x_dense = dense, names

    def ours(
        layer: Any, x: Tensor, bias: Tensor | None = None, x_scale: Tensor | None = None
    ) -> Tensor:
        out = dense(x, tensors_of(layer), x_scale)
        return out if bias is None else out + bias

    return ours


def as_one_expert(gate_up: Any, down: Any, activation: Activation) -> MoeWeights:
    """Return an MLP's two layers as a layer of one expert. Raises UnsupportedError.

    Loading leaves `sm12x_dense` on each layer whose weights our kernels can read.
    """
    formats, matrices = set(), []
    for layer in (gate_up, down):
        if (known := getattr(layer, "sm12x_dense", None)) is None:
            raise UnsupportedValueError("the plugin's kernels do not read its shared expert")
        dense, names = known
        formats.add(dense.format)
        matrices.append([t[None] for t in dense.as_read([getattr(layer, n) for n in names])])
    if len(formats) > 1 or any(layer.bias is not None for layer in (gate_up, down)):
        raise UnsupportedValueError("its shared expert has a bias, or two formats")
    (w13, w13_scale), (w2, w2_scale) = matrices
    return MoeWeights(w13, w2, w13_scale, w2_scale, formats.pop(), activation=activation)


def processed_copy(method: Any, layer: Any, process: Process, weight: Tensor) -> tuple[Any, Any]:
    """Return copies of a kernel object and of a layer with this weight, as the engine has them."""
    twin, its_method = copy.copy(layer), copy.copy(method)
    twin._buffers, twin._parameters = dict(layer._buffers), {"bias": None}
    for name, tensor in (layer._parameters | {"weight": weight}).items():
        if name != "bias" and tensor is not None:
            twin._parameters[name] = torch.nn.Parameter(tensor.clone(), requires_grad=False)
    process(its_method, twin)
    return its_method, twin


def _apply(
    apply: Apply, method: Any, names: Sequence[str], dtype: torch.dtype, *call: Any
) -> Tensor:
    """Call an engine's product on a stand-in for the layer, as the op has only its tensors."""
    x, x_scale, _, *tensors = call
    layer = SimpleNamespace(
        input_size_per_partition=x.shape[-1],
        output_size_per_partition=len(tensors[0]),
        params_dtype=dtype,
        **dict(zip(names, tensors, strict=True)),
    )
    return apply(method, layer, x if x_scale is None else (x, x_scale))
