"""The experts class through which vLLM runs a layer on our kernels."""

import dataclasses
import functools
from typing import Any

import torch

from sm12x_plugin.autotune.experts import decline, try_experts
from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import BLOCK_SIZES, WeightFormat
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.server import SERVER, has_ue8m0_scales, is_plain_fp8
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.scratch import scratch_bytes
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.ops.moe.validate import parse_activation, parse_format
from sm12x_plugin.policy.decide import Baseline
from sm12x_plugin.runtime.arguments import (
    ACTIVATION_DTYPES,
    UnsupportedError,
    UnsupportedValueError,
)
from sm12x_plugin.runtime.launch import ceil_div

# vLLM's name for each activation that we have. Its plain "swigluoai" interleaves gate and up.
ACTIVATIONS = {
    "silu": "silu",
    "swigluoai_uninterleave": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
}
_TRITON = compat.ENGINE.baseline("moe", "fp8", "triton")
_WEIGHT_ONLY = {f.name: f._replace(weight_only=True) for f in (formats.MXFP4, formats.NVFP4)}


class Sm12xExperts(compat.FusedMoEExpertsModular):
    """Reads the layer's weights and scales at each call, so that vLLM may move or reload them."""

    # vLLM's config does not tell NVFP4 from MXFP4, nor whether activations may be rounded.
    is_nvfp4, weight_only = False, False

    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        if reason := _why_unsupported(moe_config):
            return False, reason
        supported, reason = compat.FusedMoEExperts.is_supported_config(
            cls, moe_config, weight_key, activation_key, activation_format
        )
        if not supported or (format := format_of(weight_key, activation_key)) is None:
            return False, reason
        # vLLM chooses only once we have declined. MX layers meet its kernel in moe_loading.py.
        baseline, spec = None, spec_of(moe_config, format)
        if _has_baseline(moe_config, format, spec.activation):
            lossy = format.has_float_blocks and compat.is_deep_gemm_e8m0_used()
            baseline = compat.ENGINE.identify(None, "auto", requantizes=lossy)
            race_before_loading(moe_config, spec, baseline)
        decision = SERVER.decide(spec, baseline, index_of(moe_config))
        return decision.takes, None if decision.takes else decision.why

    @staticmethod
    def activation_format() -> Any:
        return compat.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        # `is_supported_config` decides, as it knows the layer's device and can give a reason.
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return format_of(weight_key, activation_key) is not None

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        # Of the other all-to-all backends, some cannot carry the unquantized inputs that we need.
        return not getattr(moe_parallel_config, "use_passthrough_all2all", False) and (
            not moe_parallel_config.use_all2all_kernels
            or moe_parallel_config.use_ag_rs_all2all_kernels
        )

    @staticmethod
    def prepare_mxfp4_weights(
        layer: Any,
        w13_weight: torch.Tensor,
        w2_weight: torch.Tensor,
        w13_weight_scale: torch.Tensor,
        w2_weight_scale: torch.Tensor,
        w13_bias: torch.Tensor | None,
        w2_bias: torch.Tensor | None,
        activation_key: Any,
    ) -> tuple[torch.Tensor | None, ...]:
        """Return the weights as the checkpoint has them."""
        tensors = w13_weight, w2_weight, w13_weight_scale, w2_weight_scale
        return *(tensor.data for tensor in tensors), w13_bias, w2_bias

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return compat.TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: Any,
    ) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """Ask for all scratch in the second workspace, as vLLM may put the output in the first."""
        dtype = self.moe_config.in_dtype
        size = scratch_bytes(MoeSpec(local_num_experts, topk, K, N // 2, self._format), M, dtype)
        return (0,), (ceil_div(size, dtype.itemsize),), (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        router_weights = None if apply_router_weight_on_input else topk_weights.contiguous()
        batch = Batch(hidden_states.contiguous(), router_weights, topk_ids.contiguous())
        format = self._format

        def on_triton(weights: Any, batch: Batch, out: torch.Tensor | None = None) -> torch.Tensor:
            out = torch.empty_like(batch.x) if out is None else out
            apply_fallback(
                self,
                output=out,
                hidden_states=batch.x,
                w1=weights.w13,
                w2=weights.w2,
                topk_weights=topk_weights if apply_router_weight_on_input else batch.topk_weights,
                topk_ids=batch.topk_ids,
                activation=activation,
                global_num_experts=global_num_experts,
                expert_map=expert_map,
                a2_scale=a2_scale,
                expert_tokens_meta=expert_tokens_meta,
                apply_router_weight_on_input=apply_router_weight_on_input,
            )
            return out

        layer = self.weights_of(w1, w2, a2_scale)
        try:
            layer = as_configured(layer, self, activation, expert_map)
        except UnsupportedError as error:
            decline(SERVER, format, error)
        else:
            is_shared = _has_baseline(self.moe_config, format, layer.activation)
            baseline = _TRITON if is_shared else None
            kernel = on_triton if is_shared and not apply_router_weight_on_input else None
            scratch = workspace2.view(torch.uint8)
            if try_experts(SERVER, layer, batch, output, baseline, kernel, scratch):
                return
        on_triton(layer, batch, output)

    def weights_of(
        self, w1: torch.Tensor, w2: torch.Tensor, a2_scale: torch.Tensor | None = None
    ) -> MoeWeights:
        """Return these weights with the layer's scales."""
        format = self._format
        layer = MoeWeights(w1, w2, self.w1_scale, self.w2_scale, format, self.a1_scale, a2_scale)
        if not format.is_nvfp4:
            return layer
        return dataclasses.replace(
            layer, w13_global_scale=self.g1_alphas, w2_global_scale=self.g2_alphas
        )

    @property
    def _format(self) -> WeightFormat:
        if self.is_nvfp4 or self.quant_config.weight_quant_dtype == "mxfp4":
            packed = formats.NVFP4 if self.is_nvfp4 else formats.MXFP4
            return _WEIGHT_ONLY[packed.name] if self.weight_only else packed
        if not self.block_shape:
            return parse_format(None, None, self.per_act_token_quant, self.a1_scale is not None)
        block = self.block_shape[0], self.block_shape[1]
        return formats.MXFP8 if block == formats.MXFP8.block else formats.fp8_blocks(block)


class Sm12xWeightOnlyExperts(Sm12xExperts):
    """Runs four-bit weights whose checkpoint keeps its activations in 16 bits."""

    weight_only = True


def _has_baseline(moe_config: Any, format: WeightFormat, activation: Activation) -> bool:
    """Return False if the user asked for our kernels, or if vLLM's might drop alpha or beta."""
    is_plain = activation == Activation(activation.name, activation.limit)
    return format.has_fallback and moe_config.moe_backend == "auto" and is_plain


def as_configured(
    layer: MoeWeights, experts: Any, activation: Any, expert_map: torch.Tensor | None
) -> MoeWeights:
    # vLLM attaches these to a layer after it has chosen the class.
    for name in ("w1_bias", "w2_bias", "w1_zp", "w2_zp", "post_gemm2_hook"):
        if getattr(experts, name, None) is not None:
            raise UnsupportedValueError(f"kernel does not support {name}")
    gated = activation_of(activation, experts.activation_config)
    return dataclasses.replace(layer, activation=gated, expert_map=expert_map)


def apply_fallback(experts: Any, *, hidden_states: torch.Tensor, **call: Any) -> None:
    """Run vLLM's Triton kernel, the one of its own that reads every FP8 format as it was loaded.

    `call` has the rest of `apply`'s arguments, but no workspaces and no input scale.
    """
    triton = compat.TritonExperts(moe_config=experts.moe_config, quant_config=experts.quant_config)
    triton.post_gemm2_hook = getattr(experts, "post_gemm2_hook", None)
    local_experts, *sizes = triton.moe_problem_size(
        hidden_states, call["w1"], call["w2"], call["topk_ids"]
    )
    workspace13, workspace2, _ = triton.workspace_shapes(
        *sizes, call["global_num_experts"], local_experts, None, call["activation"]
    )
    # A padding row may hold anything, which must not reach a tensor-wide scale.
    padding = (call["topk_ids"] < 0).all(dim=1, keepdim=True)
    values, scales = compat.moe_kernel_quantize_input(
        hidden_states.masked_fill(padding, 0),
        triton.a1_scale,
        quant_dtype=triton.quant_dtype,
        per_act_token_quant=triton.per_act_token_quant,
        block_shape=triton.block_shape,
    )
    triton.apply(
        hidden_states=values,
        a1q_scale=scales,
        workspace13=hidden_states.new_empty(workspace13),
        workspace2=hidden_states.new_empty(workspace2),
        **call,
    )


def index_of(moe_config: Any) -> int | None:
    return torch.device(moe_config.device).index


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
    """Return vLLM's keys for the weights and the activations of a microscaled format."""
    return {
        formats.MXFP4: (compat.kMxfp4Static, compat.kMxfp8Dynamic),
        formats.MXFP8: (compat.kMxfp8Static, compat.kMxfp8Dynamic),
        formats.NVFP4: (compat.kNvfp4Static, compat.kNvfp4Dynamic),
    }.get(format._replace(weight_only=False), (None, None))


def format_of(weight_key: Any, activation_key: Any) -> WeightFormat | None:
    """Return the format for a pair of vLLM's keys, or None if our op would not be exact."""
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


def _why_unsupported(moe_config: Any) -> str | None:
    """Return a reason to leave a layer, beyond those that vLLM's own check and `decide` find."""
    if moe_config.moe_backend not in ("auto", NAME):
        return f"--moe-backend {moe_config.moe_backend} was asked for"
    if SERVER.options() is None:
        return "the plugin is not enabled"
    if moe_config.in_dtype not in ACTIVATION_DTYPES:
        return f"kernel does not support {moe_config.in_dtype} activations"
    try:
        spec_of(moe_config, formats.UNQUANTIZED)
    except UnsupportedError as error:
        return str(error)
    return None


@functools.cache
def activation_of(kind: Any, options: Any) -> Activation:
    """Return a layer's activation. Raises rather than drop a parameter that a later vLLM adds."""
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


def race_before_loading(moe_config: Any, spec: MoeSpec, baseline: Baseline) -> None:
    """Race a made-up layer, unless the ranks exchange tokens, which such a layer cannot do."""
    if moe_config.dp_size == 1:
        SERVER.race_before_loading(spec, baseline, index_of(moe_config))
