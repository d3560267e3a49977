"""The experts class through which vLLM runs a layer on our kernels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.core.layers import Activation, MoeSpec
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names, Rival
from sm12x_plugin.engines.vllm import compat, layers
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.moe.scratch import scratch_bytes
from sm12x_plugin.moe.validate import parse_format
from sm12x_plugin.policy.select import Baseline
from sm12x_plugin.runtime.arguments import UnsupportedError, UnsupportedValueError
from sm12x_plugin.runtime.launch import ceil_div

plans = CheckedPlans(layers.chooser, Names("Sm12xExperts", "vLLM's TritonExperts"))
_beside_deep_gemm = CheckedPlans(layers.chooser, Names("the plugin's kernels", "vLLM's DeepGEMM"))
_TRITON, _DEEP_GEMM = compat.ENGINE.sharing("triton"), compat.ENGINE.sharing("deep_gemm")
_WEIGHT_ONLY = {f.name: f._replace(weight_only=True) for f in (formats.MXFP4, formats.NVFP4)}


class Sm12xExperts(compat.FusedMoEExpertsModular):
    """Reads the layer's weights and scales at each call, so that vLLM may move or reload them."""

    # vLLM's config does not tell NVFP4 from MXFP4, nor whether activations may be rounded.
    is_nvfp4, weight_only = False, False

    @staticmethod
    def is_supported_config(
        cls: Any, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> tuple[bool, str | None]:
        if reason := layers.why_unsupported(moe_config):
            return False, reason
        supported, reason = compat.FusedMoEExperts.is_supported_config(
            cls, moe_config, weight_key, activation_key, activation_format
        )
        if not supported or (format := layers.format_of(weight_key, activation_key)) is None:
            return False, reason
        # vLLM chooses only once we have declined. MX layers meet its kernel in selection.py.
        baseline, spec = None, layers.spec_of(moe_config, format)
        if _has_rivals(moe_config, format, spec.activation):
            lossy = format.has_float_blocks and compat.is_deep_gemm_e8m0_used()
            baseline = compat.ENGINE.baseline(None, "auto", requantizes=lossy)
            layers.race_before_loading(moe_config, spec, baseline)
        choice = layers.choose(spec, baseline, layers.index_of(moe_config))
        return choice.takes, None if choice.takes else choice.why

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
        return layers.format_of(weight_key, activation_key) is not None

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in layers.ACTIVATIONS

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
        """They stay as the checkpoint has them."""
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
        """vLLM may put the output in the first workspace, so all scratch goes in the second."""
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

        def stock(weights: Any, batch: Batch, out: torch.Tensor | None = None) -> torch.Tensor:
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

        layer = MoeWeights(w1, w2, self.w1_scale, self.w2_scale, format, self.a1_scale, a2_scale)
        if format.global_scale:
            layer = dataclasses.replace(
                layer, w13_global_scale=self.g1_alphas, w2_global_scale=self.g2_alphas
            )
        try:
            layer = _as_configured(layer, self, activation, expert_map)
        except UnsupportedError as error:
            plans.decline(format, error)
        else:
            is_shared = _has_rivals(self.moe_config, format, layer.activation)
            baseline = _TRITON if is_shared else None
            rival = stock if is_shared and not apply_router_weight_on_input else None
            if plans.try_moe(layer, batch, output, baseline, workspace2.view(torch.uint8), rival):
                return
        stock(layer, batch, output)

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
    """For four-bit weights whose checkpoint keeps its activations in 16 bits."""

    weight_only = True


def _has_rivals(moe_config: Any, format: WeightFormat, activation: Activation) -> bool:
    """Not if our kernels were asked for by name, nor if vLLM's might drop alpha or beta."""
    is_plain = activation == Activation(activation.name, activation.limit)
    return format.has_fallback and moe_config.moe_backend == "auto" and is_plain


def _as_configured(
    layer: MoeWeights, experts: Any, activation: Any, expert_map: torch.Tensor | None
) -> MoeWeights:
    # vLLM attaches these to a layer after it has chosen the class.
    for name in ("w1_bias", "w2_bias", "w1_zp", "w2_zp", "post_gemm2_hook"):
        if getattr(experts, name, None) is not None:
            raise UnsupportedValueError(f"kernel does not support {name}")
    gated = layers.activation_of(activation, experts.activation_config)
    return dataclasses.replace(layer, activation=gated, expert_map=expert_map)


def try_beside_deep_gemm(
    stock: Callable[..., torch.Tensor], method: Any, module: Any, batch: Batch
) -> torch.Tensor | None:
    """For MXFP4 experts that vLLM has laid out for DeepGEMM. None if that is to run the batch."""
    experts = method.moe_kernel.fused_experts
    weights = module.w13_weight.view(torch.uint8), module.w2_weight.view(torch.uint8)
    layer = MoeWeights(*weights, experts.w1_scale, experts.w2_scale, formats.MXFP4)

    def rival(_: Any, batch: Batch) -> torch.Tensor:
        return stock(method, module, *batch, None, None)

    return try_beside(_beside_deep_gemm, _DEEP_GEMM, rival, layer, method, module, batch)


def try_beside(
    plans: CheckedPlans,
    theirs: Baseline,
    rival: Rival,
    layer: MoeWeights,
    method: Any,
    module: Any,
    batch: Batch,
) -> torch.Tensor | None:
    """Run a batch on our kernels, from weights that vLLM's read too, or return None."""
    experts = method.moe_kernel.fused_experts
    try:
        if module.apply_router_weight_on_input:
            raise UnsupportedValueError("kernel does not support router weights on the input")
        layer = _as_configured(layer, experts, module.activation, module.expert_map)
    except UnsupportedError as error:
        plans.decline(layer.format, error, baseline=theirs)
        return None
    # The two kernels share a workspace. We ask for every batch, so that vLLM's warm-up sizes it.
    size = scratch_bytes(layer.spec(batch.topk_ids.shape[1]), len(batch.x), batch.x.dtype)
    (memory,) = compat.current_workspace_manager().get_simultaneous(((size,), torch.uint8))
    out = torch.empty_like(batch.x)
    return out if plans.try_moe(layer, batch, out, theirs, memory, rival) else None


def apply_fallback(experts: Any, *, hidden_states: torch.Tensor, **call: Any) -> None:
    """vLLM's Triton kernel: the one of its own that reads every FP8 format as it was loaded.

    `call` has the rest of `apply`'s arguments, but no workspaces and no input scale.
    """
    stock = compat.TritonExperts(moe_config=experts.moe_config, quant_config=experts.quant_config)
    stock.post_gemm2_hook = getattr(experts, "post_gemm2_hook", None)
    local_experts, *sizes = stock.moe_problem_size(
        hidden_states, call["w1"], call["w2"], call["topk_ids"]
    )
    workspace13, workspace2, _ = stock.workspace_shapes(
        *sizes, call["global_num_experts"], local_experts, None, call["activation"]
    )
    # A padding row may hold anything, which must not reach a tensor-wide scale.
    padding = (call["topk_ids"] < 0).all(dim=1, keepdim=True)
    values, scales = compat.moe_kernel_quantize_input(
        hidden_states.masked_fill(padding, 0),
        stock.a1_scale,
        quant_dtype=stock.quant_dtype,
        per_act_token_quant=stock.per_act_token_quant,
        block_shape=stock.block_shape,
    )
    stock.apply(
        hidden_states=values,
        a1q_scale=scales,
        workspace13=hidden_states.new_empty(workspace13),
        workspace2=hidden_states.new_empty(workspace2),
        **call,
    )
