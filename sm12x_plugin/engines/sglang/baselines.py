"""SGLang's own layers, built and loaded as a scheduler does it, to be timed beside ours."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from sm12x_plugin.checkpoint.quantization import MX_FORMATS, Format
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.synthetic_checkpoint import EXPERTS_PREFIX, expert_tensors
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.policy.gates import cutlass_takes
from sm12x_plugin.policy.layers import ModelLayer, MoeLayer

NAME, PACKAGE = "SGLang", "sglang"


def backends(layer: ModelLayer) -> tuple[str, ...]:
    """Values of --moe-runner-backend, or of --fp8-gemm-backend."""
    flashinfer = "flashinfer_mxfp4" if layer.scheme.format is Format.MXFP4 else "flashinfer_cutlass"
    both = "auto", "triton", "deep_gemm", "cutlass", flashinfer
    return (*both, "marlin") if isinstance(layer, MoeLayer) else both


def displaced(layer: ModelLayer) -> tuple[str, ...]:
    """The first of these that runs would get the layer if the plugin left it."""
    if isinstance(layer, MoeLayer):
        # On sm_12x, MX experts are the plugin's only where SGLang has no kernel, or on request.
        return () if layer.scheme.format in MX_FORMATS else ("triton",)
    takes = cutlass_takes(layer.n, layer.k, layer.scheme.block or ())
    return ("cutlass", "triton") if takes else ("triton",)


def load(
    layer: ModelLayer, copies: Sequence[Any], backend: str
) -> tuple[str, list[Callable[[Any], Any]]]:
    """The kernel that SGLang ends on, and a function of a batch for each copy of the weights."""
    from sm12x_plugin.engines import synthetic_checkpoint

    flag = "--moe-runner-backend" if isinstance(layer, MoeLayer) else "--fp8-gemm-backend"
    with tempfile.TemporaryDirectory() as root:
        folder = synthetic_checkpoint.write_config(Path(root), layer.scheme)
        become_scheduler(folder, flag, backend)
        quantization = quantization_of(folder)
    if isinstance(layer, MoeLayer):
        modules = [
            load_experts(quantization, weights, layer.top_k, inplace=False) for weights in copies
        ]
        runs = [functools.partial(forward, module) for module in modules]
        return _experts_kernel(modules[0]), list(runs)
    modules = [load_linear(quantization, weights) for weights in copies]
    function = modules[0].quant_method.w8a8_block_fp8_linear
    runs = [functools.partial(lambda module, x: module(x[:, 0])[0], module) for module in modules]
    return getattr(function, "func", function).__name__, list(runs)


def _experts_kernel(module: Any) -> str:
    method = getattr(module, "scheme", None) or module.quant_method
    runner = getattr(getattr(method, "runner", None), "runner_backend", None)
    return f"{type(method).__name__} on {runner.value}" if runner else type(method).__name__


_until_exit = contextlib.ExitStack()


def resolve(folder: Path, *flags: str) -> Any:
    compat.load_plugins()
    server_args = compat.prepare_server_args(["--model-path", str(folder), *flags])
    server_args.resolve_once()
    return server_args


def become_scheduler(folder: Path, *flags: str) -> None:
    """SGLang's settings are the process's, and the last that were published hold."""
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


def as_rank(rank: int = 0, ranks: int = 1) -> Any:
    parallel = dict(moe_ep_size=1, moe_ep_rank=0)
    for group in ("tp", "attn_tp", "moe_tp"):
        parallel |= {f"{group}_size": ranks, f"{group}_rank": rank}
    return compat.get_parallel().override(**parallel)


def load_experts(
    quantization: Any, whole: MoeWeights, top_k: int, rank: int = 0, ranks: int = 1, **options: Any
) -> Any:
    count, _, hidden, inner, *_ = whole.shape(top_k)
    with as_rank(rank, ranks):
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
            call.shape.k,
            call.shape.n,
            bias=False,
            params_dtype=torch.bfloat16,
            quant_config=quantization,
            prefix="proj",
        )
    module.weight.data.copy_(call.weight[0])
    module.weight_scale_inv.data.copy_(call.weight_scale[0])
    module.quant_method.process_weights_after_loading(module)
    return module
