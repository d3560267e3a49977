"""vLLM's layers in the plugin's terms, and the reasons of vLLM's own for leaving one to it."""

import dataclasses
import functools
from typing import Any

import torch

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import BLOCK_SIZES, WeightFormat
from sm12x_plugin.core.layers import Activation, MoeSpec
from sm12x_plugin.engines.chooser import Chooser
from sm12x_plugin.engines.enable import NAME
from sm12x_plugin.engines.race import Serving
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.config_rules import model_of
from sm12x_plugin.engines.vllm.enable import AUTOTUNING, current_options, installer, last_config
from sm12x_plugin.moe.validate import parse_activation
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.arguments import (
    ACTIVATION_DTYPES,
    UnsupportedError,
    UnsupportedValueError,
)
from sm12x_plugin.runtime.dtypes import FP8, SCALE_DTYPES

# vLLM's name for each activation that we have. Its plain "swigluoai" interleaves gate and up.
ACTIVATIONS = {
    "silu": "silu",
    "swigluoai_uninterleave": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
}


def _serving() -> Serving:
    if (config := last_config()) is None:
        return Serving()
    graphs, model = config.compilation_config.cudagraph_capture_sizes, config.model_config
    # The experts get every data-parallel rank's tokens.
    ranks = config.parallel_config.data_parallel_size
    is_pooled = any(getattr(model, f"enable_{n}", False) for n in ("sleep_mode", "cumem_allocator"))
    sizes = tuple(ranks * size for size in graphs or ())
    largest = ranks * config.scheduler_config.max_num_batched_tokens
    autotunes = getattr(config.kernel_config, "enable_flashinfer_autotune", False)
    return Serving(sizes, largest, is_pooled, bool(autotunes) and not installer.why_off(AUTOTUNING))


def _process_group() -> Any:
    """Data-parallel ranks exchange tokens for their experts, so they too have to choose alike."""
    if not compat.model_parallel_is_initialized() or (config := last_config()) is None:
        return None
    # A rank that joins later would wait for those that are serving.
    is_fixed = not config.parallel_config.enable_elastic_ep
    has_experts = config.model_config is not None and config.model_config.is_moe
    return (compat.get_ep_group() if has_experts and is_fixed else compat.get_tp_group()).cpu_group


chooser = Chooser(log_once, own_capability, current_options, _serving, _process_group)
choose = chooser.choose


def race_before_loading(moe_config: Any, layer: MoeSpec, baseline: Baseline) -> None:
    """Not where ranks exchange tokens, which a made-up layer cannot do."""
    if moe_config.dp_size == 1:
        chooser.race_before_loading(layer, baseline, index_of(moe_config))


def index_of(moe_config: Any) -> int | None:
    return torch.device(moe_config.device).index


def why_unsupported(moe_config: Any) -> str | None:
    """Beyond the reasons that vLLM's own check and `select` find."""
    if moe_config.moe_backend not in ("auto", NAME):
        return f"--moe-backend {moe_config.moe_backend} was asked for"
    if current_options() is None:
        return "the plugin is not enabled"
    if moe_config.in_dtype not in ACTIVATION_DTYPES:
        return f"kernel does not support {moe_config.in_dtype} activations"
    try:
        spec_of(moe_config, formats.UNQUANTIZED)
    except UnsupportedError as error:
        return str(error)
    return None


def why_declined(experts: Any, moe_config: Any, format: WeightFormat) -> str | None:
    """By one of vLLM's classes of experts, or by ours."""
    keys = *keys_of(format), experts.activation_format()
    supported, reason = experts.is_supported_config(experts, moe_config, *keys)
    return None if supported else reason or "kernel does not support it"


def why_not_linear(scheme: str, dtype: torch.dtype) -> str | None:
    """`scheme` is vLLM's name for the layer's format."""
    if (config := last_config()) is not None:
        by_scheme = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
        if (backend := by_scheme.get(scheme) or config.kernel_config.linear_backend) != "auto":
            return f"the linear backend {backend} was asked for"
    if compat.envs.VLLM_BATCH_INVARIANT:
        return "kernel does not support batch invariance"
    return None if dtype in ACTIVATION_DTYPES else f"kernel does not support {dtype} outputs"


def spec_of(moe_config: Any, format: WeightFormat) -> MoeSpec:
    options = compat.ApplyMoEActivationConfig.from_configs(
        moe_config, compat.FUSED_MOE_UNQUANTIZED_CONFIG
    )
    local, everywhere = moe_config.num_local_experts, moe_config.num_experts
    return MoeSpec(
        local,
        moe_config.experts_per_token,
        moe_config.hidden_dim,
        moe_config.intermediate_size_per_partition,
        format,
        global_experts=everywhere if everywhere > local else None,
        activation=activation_of(moe_config.activation, options),
        has_bias=moe_config.has_bias,
    )


def keys_of(format: WeightFormat) -> tuple[Any, Any]:
    """vLLM's keys for the weights and the activations of a microscaled format."""
    return {
        formats.MXFP4: (compat.kMxfp4Static, compat.kMxfp8Dynamic),
        formats.MXFP8: (compat.kMxfp8Static, compat.kMxfp8Dynamic),
        formats.NVFP4: (compat.kNvfp4Static, compat.kNvfp4Dynamic),
    }.get(format._replace(weight_only=False), (None, None))


def format_of(weight_key: Any, activation_key: Any) -> WeightFormat | None:
    """None for a pair of keys that the MoE op does not compute exactly."""
    for format in formats.formats_of("moe"):
        if format.microscaled and keys_of(format) == (weight_key, activation_key):
            return format
    if not all(is_plain_fp8(key) for key in (weight_key, activation_key)):
        return None
    weights, inputs = weight_key.scale.group_shape, activation_key.scale.group_shape
    static, shapes = activation_key.scale.static, compat.GroupShape
    # vLLM's key says groups of 128 for refined blocks too, and for compressed-tensors' dynamic
    # per-tensor scale. The layer's quant config has the truth.
    grouped = not static and inputs.row == 1 and inputs.col in BLOCK_SIZES
    if weights.row in BLOCK_SIZES and weights.col in BLOCK_SIZES:
        block = weights.row, weights.col
        return formats.fp8_blocks(block, has_ue8m0_scales()) if grouped else None
    by_row = inputs == shapes.PER_TENSOR or (inputs == shapes.PER_TOKEN and not static)
    if weights == shapes.PER_TENSOR and (by_row or grouped):
        return formats.FP8_STATIC if static else formats.FP8_TENSOR
    return formats.FP8_CHANNEL if weights == shapes.PER_CHANNEL and by_row else None


def current_model() -> Model | None:
    """Return the model that is being loaded."""
    return model_of(compat.get_current_vllm_config_or_none())


def has_ue8m0_scales() -> bool:
    return (model := current_model()) is not None and model.dense.scale == "ue8m0"


def is_weight_only(op: str) -> bool:
    """Return whether the checkpoint leaves the activations of its MX layers in 16 bits."""
    if (model := current_model()) is None:
        return False
    if model.producer in ("native", "modelopt", "compressed-tensors"):
        return (model.experts.format if op == "moe" and model.experts else model.dense).weight_only
    # For Quark, and for what the user has quantized as it loads, vLLM's own keys say.
    has_keys = model.producer in ("quark", "none")
    return not has_keys and (model.quantization.count("act_bits") or 16) > 8


def accepts(kernel: type, config: Any) -> bool:
    """Whether one of vLLM's linear kernels can run a layer on this card."""
    return compat.is_supported_and_can_implement_kernel(kernel, config, None)[0]


@functools.cache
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


def is_plain_fp8(key: Any) -> bool:
    return (
        key is not None
        and key.dtype == FP8
        and key.symmetric
        and key.scale.dtype in SCALE_DTYPES
        and key.scale2 is None
    )
