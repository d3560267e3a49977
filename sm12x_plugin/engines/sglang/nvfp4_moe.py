"""SGLang's NVFP4 experts on our kernels: whole, or beside FlashInfer's by batch size.

The layer keeps its runner, which the rest of SGLang goes by. Ours give that runner's result.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sm12x_plugin.core.formats import NVFP4
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines import nvfp4, toolkit
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Calibrated, Names
from sm12x_plugin.engines.sglang import card, compat, moe
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.arguments import UnsupportedError

plans = CheckedPlans(card.chooser, Names("the plugin's kernels", "SGLang's FlashInfer kernel"))
_FLASHINFER = compat.ENGINE.sharing("flashinfer_cutlass")
_MARLIN = compat.ENGINE.baseline("marlin", "marlin")


class Served(NamedTuple):
    """How a layer runs on our kernels."""

    # Fields of MoeWeights that hold no weights.
    settings: dict[str, Any]
    shares: bool
    largest_input: float | None = None


def process(original: Callable[..., None], method: Any, layer: Any) -> None:
    served = getattr(method, "sm12x", None)
    if served and not served.shares:  # A reload.
        nvfp4.keep_global_scales(layer)
    else:
        method.sm12x = served = choose(method, layer)
    if served is None or served.shares:
        original(method, layer)
    else:  # ModelOpt's method has made room for a second copy of the scales.
        layer.w13_blockscale_swizzled = layer.w2_blockscale_swizzled = None


def choose(method: Any, layer: Any) -> Served | None:
    """For a layer whose weights are as they were loaded."""
    config, runner = layer.moe_runner_config, getattr(method, "runner", None)
    backend = runner.runner_backend.value if runner else "an all-to-all backend"
    format = NVFP4._replace(weight_only=_is_weight_only(method))
    try:
        spec = moe.spec_of(config, format)
        choice = card.choose(spec, None)
        reason = _why_unsupported(method, layer, backend) if choice.takes else choice.why
    except UnsupportedError as error:
        reason = str(error)
    if reason:
        return leave(reason)

    is_marlin = backend == "marlin"
    settings: dict[str, Any] = dict(format=format, activation=spec.activation)
    # Marlin's runner gets local ids and applies the factor. FlashInfer's does neither.
    if is_marlin:
        factor = config.routed_scaling_factor
        settings |= dict(output_scale=factor, global_experts=spec.global_experts)
    elif spec.global_experts:
        local = torch.arange(spec.global_experts, device=layer.w2_weight_scale.device)
        local -= layer.moe_ep_rank * spec.experts
        settings["expert_map"] = local.where((local >= 0) & (local < spec.experts), -1).int()

    nvfp4.keep_global_scales(layer)
    theirs: Baseline | None = None
    own = nvfp4.why_needed(layer, spec, on_flashinfer=not is_marlin)
    if not (own or is_marlin or toolkit.has_nvcc()):
        own = "FlashInfer has no nvcc to build with"
    # Under expert parallelism, one rank's experts may need us and another's not.
    if needed := card.chooser.agreed().group.first("a look at NVFP4 experts", own):
        log_once(logging.INFO, f"the plugin runs these NVFP4 experts at every size: {needed}")
    elif is_marlin:
        card.chooser.race_before_loading(spec, theirs := _MARLIN, None)
    elif "moe" not in Options.from_environment().prefer:
        return Served(settings, True, nvfp4.experts_largest_input(layer))
    if not (choice := card.choose(spec, theirs)).takes:
        return leave(choice.why)
    producer = "modelopt" if hasattr(layer, "w13_weight_scale_2") else "compressed-tensors"
    if failure := moe.why_check_fails(plans, spec, config, producer):
        return leave(failure, logging.ERROR)
    return Served(settings, False)


def _is_weight_only(method: Any) -> bool:
    is_w4a16 = getattr(getattr(method, "quant_config", None), "is_w4a16", False)
    return is_w4a16 or not getattr(method, "has_input_global_scale", True)


def _why_unsupported(method: Any, layer: Any, backend: str) -> str | None:
    config = layer.moe_runner_config
    if backend not in ("flashinfer_cutlass", "marlin"):
        return f"the plugin does not take NVFP4 experts from {backend}"
    if backend == "marlin" and compat.get_moe_runner_backend().value == backend:
        return "its Marlin runner was asked for"
    if getattr(layer, "inference_moe_w13_interleaved", False):
        return "kernel does not support interleaved gate and up rows"
    if config.apply_router_weight_on_input or config.no_combine:
        return "kernel takes router weights only on the experts' summed outputs"
    # The runners disagree on what a limit without alpha means.
    beta = None if config.gemm1_alpha is None else 1
    has_other_beta = getattr(config, "gemm1_beta", None) not in (None, beta)
    if has_other_beta or (config.gemm1_clamp_limit and not beta):
        return "kernel does not support this mix of limit, alpha and beta"
    if compat.should_use_flashinfer_cutlass_moe_fp4_allgather():
        return "the ranks send each other tokens that are already in four bits"
    return moe.why_not_in_place(config)


def leave(reason: str, level: int = logging.INFO) -> Any:
    log_once(level, f"SGLang's own kernel runs this NVFP4 MoE layer: {reason}")


def apply(original: Callable[..., Any], method: Any, module: Any, dispatched: Any) -> Any:
    served: Served = method.sm12x
    up_first = getattr(method, "load_up_proj_weight_first", False)
    layer = nvfp4.weights_of(module, served.settings["format"], served.shares, up_first)
    layer, routing = dataclasses.replace(layer, **served.settings), dispatched.topk_output
    tensors = dispatched.hidden_states, routing.topk_weights, routing.topk_ids
    batch = Batch(*(tensor.contiguous() for tensor in tensors))

    def stock(_: MoeWeights, batch: Batch) -> torch.Tensor:
        routing = compat.StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
        dispatched = compat.StandardDispatchOutput(batch.x, None, routing)
        return original(method, module, dispatched).hidden_states

    out, baseline, rival = torch.empty_like(batch.x), None, None
    if served.shares:
        baseline, rival = _FLASHINFER, Calibrated(stock, served.largest_input)
    if plans.try_moe(layer, batch, out, baseline, rival=rival):
        return compat.StandardCombineInput(hidden_states=out)
    return original(method, module, dispatched)
