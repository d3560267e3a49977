"""vLLM's NVFP4 experts on our kernels: whole, or beside FlashInfer's by batch size.

The choice waits for the weights, because no kernel of vLLM's keeps two global scales in w13.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.core.formats import NVFP4, WeightFormat
from sm12x_plugin.engines import nvfp4
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Calibrated, Names
from sm12x_plugin.engines.vllm import compat, layers, moe, mx_selection, selection
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.policy.select import Baseline

plans = CheckedPlans(layers.chooser, Names("the plugin's kernels", "vLLM's FlashInfer kernel"))
_FLASHINFER = compat.ENGINE.sharing("flashinfer_cutlass")
# The others change more of a layer than its weights, and vLLM never chooses them on sm_12x.
_BACKENDS = "FLASHINFER_CUTLASS", "VLLM_CUTLASS", "MARLIN", "HUMMING", "EMULATION"


def process(original: Callable[..., None], method: Any, layer: Any) -> None:
    if getattr(method, "on_sm12x_kernels", False):  # A reload.
        nvfp4.keep_global_scales(layer)
    else:
        choose(method, layer)
    if method.on_sm12x_kernels:
        _build_kernel(method, layer)
    else:
        original(method, layer)


def choose(method: Any, layer: Any) -> None:
    """For a layer whose weights are as they were loaded."""
    config, format, backend = method.moe, _format_of(method), method.nvfp4_backend.name
    method.on_sm12x_kernels = method.shares_with_sm12x = False
    reason = layers.why_declined(moe.Sm12xExperts, config, format)
    if not reason and backend not in _BACKENDS:
        reason = f"the plugin does not take NVFP4 experts from {backend}"
    if not reason and nvfp4.global_scale(layer, "w13").dim() == 1:
        reason = "its weights come processed"
    if reason:
        mx_selection.leave(format, reason)
        return
    nvfp4.keep_global_scales(layer)
    theirs: Baseline | None = compat.ENGINE.baseline(backend, "auto")
    spec, group = (
        layers.spec_of(config, format),
        layers.chooser.agreed(layers.index_of(config)).group,
    )
    # Under expert parallelism, one rank's experts may need us and another's not.
    own = nvfp4.why_needed(layer, spec, on_flashinfer=backend == "FLASHINFER_CUTLASS")
    if needed := group.first("a look at NVFP4 experts", own):
        log_once(logging.INFO, f"the plugin runs these NVFP4 experts at every size: {needed}")
        theirs = None
    elif backend == "VLLM_CUTLASS":  # FlashInfer's would come first, given a compiler.
        theirs = None
    elif backend == "FLASHINFER_CUTLASS" and mx_selection.may_share(config):
        method.shares_with_sm12x = True
        method.largest_input = nvfp4.experts_largest_input(layer)
        return
    if theirs:
        layers.race_before_loading(config, spec, theirs)
    method.on_sm12x_kernels = mx_selection.takes_whole(config, format, theirs)


def _format_of(method: Any) -> WeightFormat:
    return NVFP4._replace(weight_only=method.use_a16)


def _build_kernel(method: Any, layer: Any) -> None:
    """Under Marlin's name, as that backend too is given its inputs unquantized."""
    weights = nvfp4.weights_of(layer, _format_of(method), is_swizzled=False, up_first=False)
    for name, weight in (("w13_weight", weights.w13), ("w2_weight", weights.w2)):
        if hasattr(layer, f"{name}_packed"):  # No parameter, or EPLB would move the bytes twice.
            setattr(layer, name, weight)
    method.nvfp4_backend = type(method.nvfp4_backend).MARLIN
    method.experts_cls = selection.experts_class(weights.format)
    method.moe_quant_config = compat.nvfp4_w4a16_moe_quant_config(
        weights.w13_global_scale, weights.w2_global_scale, weights.w13_scale, weights.w2_scale
    )
    method.moe_kernel = compat.make_nvfp4_moe_kernel(
        method.moe_quant_config,
        method.moe,
        method.experts_cls,
        method.nvfp4_backend,
        layer._expert_routing_tables(),
    )
    method.moe_kernel.fused_experts.is_nvfp4 = True


def try_beside_flashinfer(
    stock: Callable[..., torch.Tensor], method: Any, module: Any, batch: Batch
) -> torch.Tensor | None:
    """None if FlashInfer is to run the batch."""

    def run(_: MoeWeights, batch: Batch) -> torch.Tensor:
        return stock(method, module, *batch, None, None)

    layer = nvfp4.weights_of(module, NVFP4, is_swizzled=True, up_first=True)
    rival = Calibrated(run, method.largest_input)
    return moe.try_beside(plans, _FLASHINFER, rival, layer, method, module, batch)
