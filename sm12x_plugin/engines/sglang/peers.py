"""SGLang's kernels for a layer, to be timed beside ours."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sm12x_plugin.checkpoint.formats import MX_FORMATS, Format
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


def cutlass_takes(n: int, k: int, block: Sequence[int]) -> bool:
    """For other shapes, SGLang's CUTLASS function runs its Triton kernel."""
    return n % 128 == k % 128 == 0 and list(block) == [128, 128]


def load(
    layer: ModelLayer, copies: Sequence[Any], backend: str
) -> tuple[str, list[Callable[[Any], Any]]]:
    """The kernel that SGLang ends on, and a function of a batch for each copy of the weights."""
    from sm12x_plugin.engines import stand_in
    from sm12x_plugin.engines.sglang import standalone

    flag = "--moe-runner-backend" if isinstance(layer, MoeLayer) else "--fp8-gemm-backend"
    with tempfile.TemporaryDirectory() as root:
        folder = stand_in.write_config(Path(root), layer.scheme)
        standalone.become_scheduler(folder, flag, backend)
        quantization = standalone.quantization_of(folder)
    if isinstance(layer, MoeLayer):
        modules = [
            standalone.load_experts(quantization, weights, layer.top_k, inplace=False)
            for weights in copies
        ]
        runs = [functools.partial(standalone.forward, module) for module in modules]
        return _experts_kernel(modules[0]), list(runs)
    modules = [standalone.load_linear(quantization, weights) for weights in copies]
    function = modules[0].quant_method.w8a8_block_fp8_linear
    runs = [functools.partial(lambda module, x: module(x[:, 0])[0], module) for module in modules]
    return getattr(function, "func", function).__name__, list(runs)


def _experts_kernel(module: Any) -> str:
    method = getattr(module, "scheme", None) or module.quant_method
    runner = getattr(getattr(method, "runner", None), "runner_backend", None)
    return f"{type(method).__name__} on {runner.value}" if runner else type(method).__name__
