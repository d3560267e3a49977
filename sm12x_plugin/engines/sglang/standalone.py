"""SGLang's own layers, built and loaded as a scheduler does it, to be timed beside ours."""

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from sm12x_plugin.autotune.jobs import Loaded
from sm12x_plugin.autotune.synthetic import (
    EXPERTS_PREFIX,
    expert_tensors,
    linear_tensors,
    write_config,
)
from sm12x_plugin.core.spec import Spec, format_of
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.spec import MoeSpec

_until_exit = contextlib.ExitStack()


def load(layer: Spec, copies: Sequence[Any], backend: str, producer: str = "") -> list[Loaded]:
    """Load each copy of the weights, from a checkpoint by the usual producer or by this one."""
    flags: tuple[str, ...] = ()
    if layer.op in ("moe", "linear"):
        dense = "--fp4-gemm-backend" if format_of(layer).is_nvfp4 else "--fp8-gemm-backend"
        flags = "--moe-runner-backend" if layer.op == "moe" else dense, backend
    with tempfile.TemporaryDirectory() as root:
        become_scheduler(folder := write_config(Path(root), layer, producer), *flags)
        quantization = quantization_of(folder)
    if not flags:  # It has no layer, and its adapter calls a function.
        return resolve_name(compat.ENGINE.ours(f"ops.{layer.op}:standalone"))(layer, copies)
    loader: Any = {"moe": _experts, "linear": _linear}[layer.op]
    return [loader(quantization, layer, weights) for weights in copies]


def _experts(quantization: Any, layer: MoeSpec, weights: MoeWeights) -> Loaded:
    module = load_experts(quantization, weights, layer.top_k, inplace=False)
    method = getattr(module, "scheme", None) or module.quant_method
    runner = getattr(getattr(method, "runner", None), "runner_backend", None)
    name = f"{type(method).__name__} on {runner.value}" if runner else type(method).__name__
    return name, functools.partial(forward, module)


def _linear(quantization: Any, layer: LinearSpec, weights: LinearArgs) -> Loaded:
    module = load_linear(quantization, weights)
    kernel: Any = type(method := module.quant_method)
    if not layer.format.is_nvfp4:
        kernel = method.w8a8_block_fp8_linear or method.w8a8_mxfp8_linear
    return getattr(kernel, "func", kernel).__name__, lambda batch: module(batch.x[:, 0])[0]


def resolve(folder: Path, *flags: str) -> Any:
    compat.load_plugins()
    server_args = compat.prepare_server_args(["--model-path", str(folder), *flags])
    server_args.resolve_once()
    return server_args


def become_scheduler(folder: Path, *flags: str) -> None:
    """Publish a scheduler's settings for these flags, in place of the process's earlier ones."""
    # A scheduler has imported the layers by the time that it loads plugins.
    for module in ("fused_moe", "quantization"):
        compat.ENGINE.load(module)
    _until_exit.close()
    # The model's own weights are never loaded, so they need not fit.
    compat.publish(resolve(folder, "--mem-fraction-static", "0.5", *flags), role="scheduler")
    # One rank has no group. SGLang's kernel asks for it, for symmetric memory that is off.
    _until_exit.enter_context(compat.get_parallel().override(tp_group=None))
    compat.initialize_moe_config()
    compat.initialize_fp8_gemm_config()
    compat.initialize_fp4_gemm_config()


def quantization_of(folder: Path) -> Any:
    return compat._get_quantization_config(compat.ModelConfig(str(folder)), compat.LoadConfig())


def as_rank(rank: int = 0, ranks: int = 1, expert_parallel: bool = False) -> Any:
    parallel = dict(moe_ep_size=1, moe_ep_rank=0, moe_tp_size=1, moe_tp_rank=0)
    for group in ("tp", "attn_tp", "moe_ep" if expert_parallel else "moe_tp"):
        parallel |= {f"{group}_size": ranks, f"{group}_rank": rank}
    return compat.get_parallel().override(**parallel)


def load_experts(
    quantization: Any, whole: MoeWeights, top_k: int, rank: int = 0, ranks: int = 1, **options: Any
) -> Any:
    count, _, hidden, inner, *_ = whole.spec(top_k)
    with as_rank(rank, ranks, options.pop("expert_parallel", False)):
        with whole.w2.device:
            module = compat.FusedMoE(
                num_experts=count,
                hidden_size=hidden,
                intermediate_size=inner,
                layer_id=1,
                top_k=top_k,
                params_dtype=torch.bfloat16,
                quant_config=quantization,
                prefix=EXPERTS_PREFIX,
                swiglu_limit=whole.activation.limit,
                **{"activation": whole.activation.name} | options,
            )
        for name, tensor, shard, expert in expert_tensors(whole, module):
            parameter = getattr(module, name)
            parameter.weight_loader(parameter, tensor, name, shard, expert)
        module.quant_method.process_weights_after_loading(module)
    return module


def forward(module: Any, batch: Batch) -> torch.Tensor:
    routing = compat.StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
    # Some runners empty the tensor that they are given, to free it early.
    x = batch.x.clone() if module.moe_runner_config.inplace else batch.x.detach()
    return module.quant_method.apply(
        module, compat.StandardDispatchOutput(x, None, routing)
    ).hidden_states


def load_linear(quantization: Any, call: LinearArgs) -> Any:
    with call.weight.device:
        module = compat.ReplicatedLinear(
            call.spec.k,
            call.spec.n,
            bias=False,
            params_dtype=torch.bfloat16,
            quant_config=quantization,
            prefix="proj",
        )
    for parameter, tensor in linear_tensors(call, module):
        parameter.data.copy_(tensor)
    module.quant_method.process_weights_after_loading(module)
    return module
