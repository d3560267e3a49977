"""vLLM's own layers, built and loaded as a worker does it, to be timed beside ours."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.checkpoint.quantization import Format
from sm12x_plugin.engines.synthetic_checkpoint import EXPERTS_PREFIX, expert_tensors
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.policy.layers import ModelLayer, MoeLayer

NAME, PACKAGE = "vLLM", "vllm"


def backends(layer: ModelLayer) -> tuple[str, ...]:
    """Values of --moe-backend, or of --linear-backend."""
    if layer.scheme.format is Format.MXFP4:
        return "auto", "triton_unfused", "deep_gemm", "flashinfer_cutlass", "b12x", "marlin"
    both = "auto", "triton", "deep_gemm", "cutlass", "flashinfer_cutlass", "marlin"
    return both if isinstance(layer, MoeLayer) else (*both, "b12x")


def displaced(layer: ModelLayer) -> tuple[str, ...]:
    """The first of these that runs would get the layer if the plugin left it."""
    if isinstance(layer, MoeLayer):
        return ("auto",)
    return ("deep_gemm", "cutlass", "triton") if layer.scheme.ue8m0 else ("cutlass", "triton")


def load(
    layer: ModelLayer, copies: Sequence[Any], backend: str
) -> tuple[str, list[Callable[[Any], Any]]]:
    """The kernel that vLLM ends on, and a function of a batch for each copy of the weights."""
    from sm12x_plugin.engines import synthetic_checkpoint
    from sm12x_plugin.engines.vllm import compat

    with tempfile.TemporaryDirectory() as folder:
        # With them all, a layer's quantization is one kernel and not plain torch.
        config = config_of(synthetic_checkpoint.write_config(Path(folder), layer.scheme), "all")
    is_moe = isinstance(layer, MoeLayer)
    setattr(config.kernel_config, "moe_backend" if is_moe else "linear_backend", backend)
    modules = []
    for weights in copies:
        with as_worker(config):
            if isinstance(layer, MoeLayer):
                compat.init_workspace_manager(weights.w2.device)
                modules.append(load_experts(config, weights, layer.top_k))
            else:
                modules.append(module := fill_linear(config.quant_config, weights))
                module.quant_method.process_weights_after_loading(module)
    kernel = (experts_of if is_moe else linear_kernel_of)(modules[0])
    run = forward if is_moe else lambda module, x: module(x[:, 0])
    return type(kernel).__name__, [functools.partial(run, module) for module in modules]


def config_of(folder: Path, custom_ops: str | None = None, **parallel: Any) -> Any:
    """`custom_ops` is for layers that are to run without torch.compile."""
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
    """A layer asks its group only for these two numbers, until it has to communicate."""
    group = compat.parallel_state._TP
    compat.parallel_state._TP = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    try:
        with compat.set_current_vllm_config(config), compat.set_default_torch_dtype(torch.bfloat16):
            yield
    finally:
        compat.parallel_state._TP = group
        config.compilation_config.static_forward_context.clear()


def load_experts(config: Any, whole: MoeWeights, top_k: int) -> Any:
    count, _, hidden, inner, *_ = whole.shape(top_k)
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
    for name, tensor, shard, expert in expert_tensors(whole, module):
        parameter = getattr(module, name)
        parameter.weight_loader(parameter, tensor, name, shard, expert)
    module.quant_method.process_weights_after_loading(module)
    return module


def experts_of(module: Any) -> Any:
    return module.quant_method.moe_kernel.fused_experts


def forward(module: Any, batch: Batch) -> torch.Tensor:
    return module.quant_method.apply(module, *batch, shared_experts=None, shared_experts_input=None)


def fill_linear(quant_config: Any, call: LinearArgs) -> Any:
    """A layer that holds the call's weights, and is still to process them."""
    with call.weight.device:
        module = compat.ReplicatedLinear(
            call.shape.k,
            call.shape.n,
            bias=call.bias is not None,
            return_bias=False,
            quant_config=quant_config,
            prefix="proj",
            disable_tp=True,
        )
    for name, parameter in module.named_parameters():
        parameter.weight_loader(parameter, getattr(call, name.removesuffix("_inv"))[0])
    return module


def linear_kernel_of(module: Any) -> Any:
    return getattr(module, "scheme", module.quant_method).fp8_linear
