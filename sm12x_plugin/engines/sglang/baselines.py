"""SGLang's own layers, built and loaded as a scheduler does it, to be timed beside ours."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.formats import MXFP8_BLOCKS, WeightFormat
from sm12x_plugin.core.layers import LayerSpec, LinearSpec, MoeSpec
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.synthetic_checkpoint import (
    EXPERTS_PREFIX,
    expert_tensors,
    linear_tensors,
    write_config,
)
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.policy.gates import cutlass_takes
from sm12x_plugin.policy.select import Baseline

NAME, PACKAGE = compat.ENGINE.title, compat.ENGINE.package
_FLAGS = {"moe": "--moe-runner-backend", "linear": "--fp8-gemm-backend"}
_until_exit = contextlib.ExitStack()

# A kernel's name, and a function of a batch.
Loaded = tuple[str, Callable[[Any], Any]]


def _flag_of(layer: LayerSpec) -> str:
    is_fp4 = layer.op == "linear" and layer.format.global_scale
    return "--fp4-gemm-backend" if is_fp4 else _FLAGS[layer.op]


def backends(layer: LayerSpec) -> tuple[str, ...]:
    """Values of the layer's flag."""
    if layer.format.global_scale:
        return "auto", "flashinfer_cutlass", "flashinfer_cutedsl", "marlin"
    if layer.op == "linear" and layer.format.bits < 8:
        return ()
    flashinfer = "flashinfer_mxfp4" if layer.format.name == "mxfp4" else "flashinfer_cutlass"
    both = "auto", "triton", "deep_gemm", "cutlass", flashinfer
    return {"moe": (*both, "marlin"), "linear": both}[layer.op]


def displaced(layer: LayerSpec) -> tuple[str, ...]:
    """The first of these that runs would get the layer if the plugin left it."""
    if layer.format.global_scale:
        return ("flashinfer_cutlass", "marlin") if layer.format.may_use_scaled_mma else ("marlin",)
    if layer.op == "linear" and layer.format.bits < 8:
        return ()
    if layer.op == "linear" and not layer.format.has_fallback:
        return ("flashinfer_cutlass",)
    if not layer.format.has_fallback:
        return ("flashinfer_mxfp4",) if layer.format.name == "mxfp4" else ()
    has_cutlass = isinstance(layer, LinearSpec) and cutlass_takes(layer)
    return ("cutlass", "triton") if has_cutlass else ("triton",)


def describe(layer: LayerSpec, backend: str, kernel: str) -> Baseline:
    same_weights = layer.format.has_fallback or layer.op == "linear"
    if layer.format.global_scale:
        same_weights = backend == "flashinfer_cutlass"
    return compat.ENGINE.baseline(backend, backend, same_weights=same_weights)


def ours(layer: LayerSpec) -> str:
    """Return the backend under which the layer is offered to the plugin."""
    return "triton" if layer.format.is_mx else "auto"


def load(layer: LayerSpec, copies: Sequence[Any], backend: str, producer: str = "") -> list[Loaded]:
    """Load each copy of the weights, from a checkpoint by the usual producer or by this one."""
    with tempfile.TemporaryDirectory() as root:
        folder = write_config(Path(root), layer, producer)
        become_scheduler(folder, _flag_of(layer), backend)
        quantization = quantization_of(folder)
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
    if not layer.format.global_scale:
        kernel = method.w8a8_block_fp8_linear or method.w8a8_mxfp8_linear
    return getattr(kernel, "func", kernel).__name__, lambda batch: module(batch.x[:, 0])[0]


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


def dense_as_loaded(model: Model) -> WeightFormat:
    """With UE8M0 scales, SGLang rounds the activations' too, which makes MXFP8 of blocks of 32."""
    is_mx = (model.dense.block, model.dense.scale) == (MXFP8_BLOCKS.block, "ue8m0")
    return MXFP8_BLOCKS if is_mx else model.dense
