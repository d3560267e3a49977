"""Which of vLLM's MoE layers the op computes exactly, and if not, why."""

import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import describe
from sm12x_plugin.checkpoint.quantization import Format, Scheme
from sm12x_plugin.core.capability import has_fp8
from sm12x_plugin.core.layers import BLOCK_SIZES
from sm12x_plugin.engines.enable import NAME
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.engines.vllm.enable import current_options
from sm12x_plugin.moe.args import Activation
from sm12x_plugin.moe.validate import parse_activation
from sm12x_plugin.policy import ops
from sm12x_plugin.policy.layers import MoeLayer
from sm12x_plugin.policy.ops import Options
from sm12x_plugin.policy.rivals import Rival
from sm12x_plugin.runtime.arguments import (
    ACTIVATION_DTYPES,
    UnsupportedError,
    UnsupportedValueError,
)
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.dtypes import FP8, SCALE_DTYPES

# vLLM's name for each activation that we have. Its plain "swigluoai" interleaves gate and up.
ACTIVATIONS = {
    "silu": "silu",
    "swigluoai_uninterleave": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
}


def layer_problem(moe_config: Any) -> str | None:
    """Why we leave a layer to vLLM, beyond the reasons that its own check finds."""
    if moe_config.moe_backend not in ("auto", NAME):
        return f"--moe-backend {moe_config.moe_backend} was asked for"
    if (wanted := current_options()) is None:
        return "the plugin is not enabled"
    if problem := disagreement(moe_config, wanted):
        return problem
    if problem := ops.problem("moe", own_capability(torch.device(moe_config.device).index), wanted):
        return problem
    if moe_config.has_bias:
        return "kernel does not support expert biases"
    if moe_config.in_dtype not in ACTIVATION_DTYPES:
        return f"kernel does not support {moe_config.in_dtype} activations"
    if problem := ops.moe_size_problem(
        moe_config.hidden_dim,
        moe_config.intermediate_size_per_partition,
        moe_config.num_local_experts,
        moe_config.experts_per_token,
    ):
        return problem
    try:
        options = compat.ApplyMoEActivationConfig.from_configs(
            moe_config, compat.FUSED_MOE_UNQUANTIZED_CONFIG
        )
        activation_of(moe_config.activation, options)
    except UnsupportedError as error:
        return str(error)
    return None


def tuning_problem(moe_config: Any, weight_key: Any, activation_key: Any) -> str | None:
    """For a layer that we could run: that vLLM's own choice was measured faster."""
    card = torch.device("cuda", torch.device(moe_config.device).index)
    options, tuning = current_options(), device_of(card).tuning
    if not (options and tuning.faster_peers and moe_config.moe_backend == "auto"):
        return None
    layer = MoeLayer(
        moe_config.num_local_experts,
        moe_config.experts_per_token,
        moe_config.hidden_dim,
        moe_config.intermediate_size_per_partition,
        Scheme(_format_of(weight_key, activation_key), ue8m0=has_ue8m0_scales()),
    )
    return Rival("vllm", "auto").problem(layer.name, tuning, options, layer.scheme)


def _format_of(weight_key: Any, activation_key: Any) -> Format:
    if weight_key in (compat.kMxfp4Static, compat.kMxfp8Static):
        return Format.MXFP4 if weight_key == compat.kMxfp4Static else Format.MXFP8
    if weight_key.scale.group_shape == compat.GroupShape.PER_TENSOR:
        return Format.FP8_STATIC if activation_key.scale.static else Format.FP8_TENSOR
    by_channel = weight_key.scale.group_shape == compat.GroupShape.PER_CHANNEL
    return Format.FP8_CHANNEL if by_channel else Format.FP8_BLOCK


def has_ue8m0_scales() -> bool:
    """Whether the checkpoint that is being loaded says so."""
    model = getattr(compat.get_current_vllm_config_or_none(), "model_config", None)
    if (hf_config := getattr(model, "hf_config", None)) is None:
        return False
    try:
        return describe(hf_config.to_dict()).dense.ue8m0
    except CheckpointError:
        return False


def activation_of(kind: Any, options: Any) -> Activation:
    """Raises rather than drop a parameter, such as one that a later vLLM adds."""
    if kind.value not in ACTIVATIONS:
        raise UnsupportedValueError(f"kernel does not support the {kind.value} activation")
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if field.name not in ("clamp_limit", "alpha", "beta") and value != field.default:
            raise UnsupportedValueError(
                f"kernel does not support the activation parameter {field.name}"
            )
    name = ACTIVATIONS[kind.value]
    return parse_activation(name, options.clamp_limit, options.alpha, options.beta)


def supports_scheme(weight_key: Any, activation_key: Any) -> bool:
    if weight_key in (compat.kMxfp4Static, compat.kMxfp8Static):
        return activation_key == compat.kMxfp8Dynamic
    if not all(is_plain_fp8(key) for key in (weight_key, activation_key)):
        return False
    weights, inputs = weight_key.scale.group_shape, activation_key.scale.group_shape
    # vLLM's key says groups of 128 for refined blocks too, and for compressed-tensors' dynamic
    # per-tensor scale. The layer's quant config has the truth.
    grouped = not activation_key.scale.static and inputs.row == 1 and inputs.col in BLOCK_SIZES
    if weights.row in BLOCK_SIZES and weights.col in BLOCK_SIZES:
        return grouped
    if weights == compat.GroupShape.PER_TENSOR and grouped:
        return True
    per_token = inputs == compat.GroupShape.PER_TOKEN and not activation_key.scale.static
    return weights in (compat.GroupShape.PER_TENSOR, compat.GroupShape.PER_CHANNEL) and (
        per_token or inputs == compat.GroupShape.PER_TENSOR
    )


def is_plain_fp8(key: Any) -> bool:
    return (
        key is not None
        and key.dtype == FP8
        and key.symmetric
        and key.scale.dtype in SCALE_DTYPES
        and key.scale2 is None
    )


def disagreement(moe_config: Any, options: Options) -> str | None:
    """Why the ranks might not choose alike. Each must ask, before it looks at its own card."""
    if moe_config.dp_size == 1 or not compat.model_parallel_is_initialized():
        return None
    config = compat.get_current_vllm_config_or_none()
    if config is not None and config.parallel_config.enable_elastic_ep:
        return None  # A rank that joins later would wait for the others for ever.
    return _compare(torch.device("cuda", torch.device(moe_config.device).index), options)


@functools.cache
def _compare(card: torch.device, options: Options) -> str | None:
    """Once, as vLLM asks about a layer again on single ranks."""
    capability, group = own_capability(card.index), compat.get_ep_group()
    losses = device_of(card).tuning.faster_peers if has_fp8(capability) else {}
    own = {"capability": capability, "settings": options, "tuning": sorted(losses)}
    everyone: list[Any] = [None] * group.world_size
    dist.all_gather_object(everyone, own, group.cpu_group)
    differing = [what for what in own if any(other[what] != own[what] for other in everyone)]
    return f"the data-parallel ranks differ in {' and '.join(differing)}" if differing else None
