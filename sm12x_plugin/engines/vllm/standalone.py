"""vLLM's own layers, built and loaded as a worker does it, to be timed beside ours."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.autotune.jobs import Loaded
from sm12x_plugin.autotune.synthetic import (
    EXPERTS_PREFIX,
    expert_tensors,
    linear_tensors,
    write_config,
)
from sm12x_plugin.core.spec import Spec
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.spec import MoeSpec


def load(layer: Spec, copies: Sequence[Any], backend: str, producer: str = "") -> list[Loaded]:
    """Load each copy of the weights, from a checkpoint by the usual producer or by this one."""
    if layer.op not in ("moe", "linear"):  # It has no layer, and its adapter calls a function.
        return resolve_name(compat.ENGINE.ours(f"ops.{layer.op}:standalone"))(layer, copies)
    with tempfile.TemporaryDirectory() as folder:
        # With them all, a layer's quantization is one kernel and not plain torch.
        config = config_of(write_config(Path(folder), layer, producer), "all")
    setattr(config.kernel_config, f"{layer.op}_backend", backend)
    loader: Any = {"moe": _experts, "linear": _linear}[layer.op]
    return [loader(config, layer, weights) for weights in copies]


def _experts(config: Any, layer: MoeSpec, weights: MoeWeights) -> Loaded:
    with as_worker(config):
        compat.init_workspace_manager(weights.w2.device)
        module = load_experts(config, weights, layer.top_k)
    return type(experts_of(module)).__name__, functools.partial(forward, module)


def _linear(config: Any, layer: Spec, weights: LinearArgs) -> Loaded:
    with as_worker(config):
        module = fill_linear(config.quant_config, weights)
        module.quant_method.process_weights_after_loading(module)
    return type(linear_kernel_of(module)).__name__, lambda batch: module(batch.x[:, 0])


def config_of(folder: Path, custom_ops: str | None = None, **parallel: Any) -> Any:
    """Return vLLM's config for a folder. `custom_ops` is for layers that are not compiled."""
    model = compat.EngineArgs(model=str(folder), skip_tokenizer_init=True).create_model_config()
    uncompiled = {"custom_ops": [custom_ops], "mode": 0} if custom_ops else {}
    config = compat.VllmConfig(
        parallel_config=compat.ParallelConfig(**parallel),
        compilation_config=compat.CompilationConfig(**uncompiled),
    )
    config.model_config = model
    config.quant_config = compat.VllmConfig._get_quantization_config(model, config.load_config)
    return config


@contextlib.contextmanager
def as_worker(config: Any, rank: int = 0, ranks: int = 1) -> Iterator[None]:
    """Stand in for a worker. A layer asks its group only for its rank and size as it loads."""
    group = compat.parallel_state._TP
    compat.parallel_state._TP = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    try:
        with compat.set_current_vllm_config(config), compat.set_default_torch_dtype(torch.bfloat16):
            yield
    finally:
        compat.parallel_state._TP = group
        config.compilation_config.static_forward_context.clear()


def load_experts(config: Any, whole: MoeWeights, top_k: int) -> Any:
    count, _, hidden, inner, *_ = whole.spec(top_k)
    with whole.w2.device:
        module = compat.FusedMoEFactory(
            count,
            top_k,
            hidden,
            inner,
            params_dtype=torch.bfloat16,
            quant_config=config.quant_config,
            activation=whole.activation.name,
            swiglu_limit=whole.activation.limit,
            dp_size=1,
            pcp_size=1,
            prefix=EXPERTS_PREFIX,
        ).routed_experts
    fill_experts(module, whole)
    module.quant_method.process_weights_after_loading(module)
    return module


def fill_experts(module: Any, whole: MoeWeights) -> None:
    for name, tensor, shard, expert in expert_tensors(whole, module):
        parameter = getattr(module, name)
        parameter.weight_loader(parameter, tensor, name, shard, expert)


def experts_of(module: Any) -> Any:
    return module.quant_method.moe_kernel.fused_experts


def forward(module: Any, batch: Batch) -> torch.Tensor:
    return module.quant_method.apply(module, *batch, shared_experts=None, shared_experts_input=None)


def fill_linear(quant_config: Any, call: LinearArgs) -> Any:
    """Return a layer that holds the call's weights, and is still to process them."""
    with call.weight.device:
        module = compat.ReplicatedLinear(
            call.spec.k,
            call.spec.n,
            bias=call.bias is not None,
            return_bias=False,
            quant_config=quant_config,
            prefix="proj",
            disable_tp=True,
        )
    for parameter, tensor in linear_tensors(call, module):
        parameter.weight_loader(parameter, tensor)
    return module


def linear_kernel_of(module: Any) -> Any:
    method = getattr(module, "scheme", module.quant_method)
    return getattr(method, "fp8_linear", None) or method.kernel
