"""vLLM's kernels for a layer, to be timed beside ours."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sm12x_plugin.checkpoint.formats import Format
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
    from sm12x_plugin.engines import stand_in
    from sm12x_plugin.engines.vllm import compat, standalone

    with tempfile.TemporaryDirectory() as folder:
        # With them all, a layer's quantization is one kernel and not plain torch.
        config = standalone.config_of(stand_in.write_config(Path(folder), layer.scheme), "all")
    is_moe = isinstance(layer, MoeLayer)
    setattr(config.kernel_config, "moe_backend" if is_moe else "linear_backend", backend)
    modules = []
    for weights in copies:
        with standalone.as_worker(config):
            if isinstance(layer, MoeLayer):
                compat.init_workspace_manager(weights.w2.device)
                modules.append(standalone.load_experts(config, weights, layer.top_k))
            else:
                modules.append(module := standalone.fill_linear(config.quant_config, weights))
                module.quant_method.process_weights_after_loading(module)
    kernel = (standalone.experts_of if is_moe else standalone.linear_kernel_of)(modules[0])
    run = standalone.forward if is_moe else lambda module, x: module(x[:, 0])
    return type(kernel).__name__, [functools.partial(run, module) for module in modules]
