"""The places at which SGLang's layers reach our kernels, which load only once they are wanted."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core import formats
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines import source
from sm12x_plugin.engines.feature import Feature, Hook
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.policy.select import why_off


def _fused_experts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from sm12x_plugin.engines.sglang import moe

    output = moe.try_fused_experts(original, args, kwargs, _HONOURED)
    return original(*args, **kwargs) if output is None else output


def _dispatch_linear(
    original: Callable[..., Any], weight_block_size: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from sm12x_plugin.engines.sglang import linear

    stock = original(weight_block_size, *args, **kwargs)
    return linear.in_place_of(stock, weight_block_size)


def _dispatch_mxfp8_linear(original: Callable[..., Any]) -> Any:
    from sm12x_plugin.engines.sglang import mxfp8_linear

    return mxfp8_linear.beside_flashinfer(original())


def _process_linear(original: Callable[..., Any], self: Any, layer: Any) -> None:
    from sm12x_plugin.engines.sglang import mxfp8_linear

    original(self, layer)
    scale = getattr(layer, "weight_scale_inv", None)
    self.w8a8_block_fp8_linear = mxfp8_linear.in_place_of_triton(
        self.w8a8_block_fp8_linear, self.quant_config.weight_block_size, scale
    )


def _wo_a_einsum(
    original: Callable[..., Any],
    o_fp8: Any,
    o_s: Any,
    weight: Any,
    weight_scale: Any,
    recipe: tuple[int, int, int],
    out: Any = None,
    **more: Any,
) -> Any:
    """On sm_12x, SGLang uses this recipe, of plain float32 scales, only without a DeepGEMM."""
    if tuple(recipe) == (1, 128, 128) and not (more or isinstance(out, tuple)):
        import torch

        from sm12x_plugin.engines.sglang import linear

        capability = torch.cuda.get_device_capability(o_fp8.device.index)
        if why_off("linear", capability, Options.from_environment()) is None:
            result = linear.wo_a(o_fp8, o_s, weight, weight_scale)
            return result if out is None else out.copy_(result)
    return original(o_fp8, o_s, weight, weight_scale, recipe, out, **more)


def _has_wo_a_helper() -> bool:
    """Before 0.5.23 the model calls DeepGEMM inline, so nothing has moved and nothing is hooked."""
    return source.has(_WO_A.target)


# Inside SGLang's custom op, and looked up at each call. The runner's own entry point is not:
# a table holds that function from import on, so a hook on it would never fire.
_EXPERTS = Hook(
    f"{compat.LAYERS}.moe.moe_runner.triton_utils.fused_moe:fused_experts_impl",
    ("hidden_states", "w1", "w2", "topk_weights", "topk_ids"),
    _fused_experts,
    "FP8 MoE layers on the Triton runner go to the plugin's kernels",
    keywords=(
        "inplace", "use_fp8_w8a8", "per_channel_quant", "w1_scale", "w2_scale", "a1_scale",
        "a2_scale", "block_shape", "activation", "gemm1_alpha", "gemm1_limit", "swiglu_limit",
        "gate_up_interleaved", "apply_router_weight_on_input", "routed_scaling_factor",
        "no_combine", "filter_expert",
    ),
)  # fmt: skip
_LINEAR = Hook(
    f"{compat.LAYERS}.quantization.fp8_utils:dispatch_w8a8_block_fp8_linear",
    ("weight_block_size",),
    _dispatch_linear,
    "block-FP8 linear layers go to the plugin's kernels",
)
_WO_A = Hook(
    "sglang.srt.models.deepseek_v4:_fp8_wo_a_einsum",
    ("o_fp8", "o_s", "weight", "weight_scale", "recipe", "out"),
    _wo_a_einsum,
    "DeepSeek-V4's wo_a goes to the plugin's kernels where DeepGEMM cannot run it",
    _has_wo_a_helper,
)
EXPERTS = Feature(compat.ENGINE, "FP8 experts", (_EXPERTS,), tuple(compat.EXPERTS))
LINEAR = Feature(compat.ENGINE, "block-FP8 linear layers", (_LINEAR,), tuple(compat.LINEAR))
MXFP8_LINEAR = Feature(
    compat.ENGINE,
    "MXFP8 linear layers",
    (
        Hook(
            f"{compat.LAYERS}.quantization.fp8_utils:dispatch_w8a8_mxfp8_linear",
            (),
            _dispatch_mxfp8_linear,
            "MXFP8 linear layers in FlashInfer's layout go to the faster kernel at each batch size",
        ),
        Hook(
            f"{compat.LAYERS}.quantization.fp8:Fp8LinearMethod.process_weights_after_loading",
            ("self", "layer"),
            _process_linear,
            "linear layers in UE8M0 blocks of 32 x 32 go to the plugin's MXFP8 kernels",
        ),
    ),
    tuple(compat.MXFP8_LINEAR),
)
WO_A = Feature(compat.ENGINE, "DeepSeek-V4's wo_a", (_WO_A,))
# Of a call's arguments, those that our kernels honour. Only newer releases have the last two.
_HONOURED = frozenset(
    (*_EXPERTS.parameters, *_EXPERTS.keywords, "w2_block_shape", "no_combine_keep_router_weight")
)


def serves_wo_a(capability: Capability, options: Options) -> bool:
    is_off = why_off("linear", capability, options) or WO_A.why_off()
    return not is_off and _has_wo_a_helper()


_METHOD = f"{compat.LAYERS}.quantization.fp8:Fp8MoEMethod"


def _holds_mx(method: Any) -> bool:
    """Not where SGLang was asked to quantize the experts, or to convert them to FP8 blocks."""
    if method.is_fp4_expert:
        return not method.dequant_fp4_to_fp8
    stored = method.use_mxfp8 and method.quant_config.is_checkpoint_fp8_serialized
    return stored and not method.convert_mxfp8_to_block


def _create_weights(
    original: Callable[..., Any], self: Any, layer: Any, *args: Any, **kwargs: Any
) -> Any:
    if _holds_mx(self) and not kwargs.get("with_bias"):
        import torch

        from sm12x_plugin.engines.sglang import moe

        format = formats.MXFP4 if self.is_fp4_expert else formats.MXFP8
        self.on_sm12x_kernels = moe.takes_mx(layer, format)
        if self.on_sm12x_kernels and self.is_fp4_expert:
            # SGLang's own choice is float32, which would add a sixth to the layer's memory.
            kwargs["fp4_scale_dtype"] = torch.float8_e8m0fnu
    return original(self, layer, *args, **kwargs)


def _process_weights(original: Callable[..., Any], self: Any, layer: Any) -> None:
    if not getattr(self, "on_sm12x_kernels", False):
        original(self, layer)


def _quant_info(original: Callable[..., Any], self: Any, layer: Any) -> Any:
    if not getattr(self, "on_sm12x_kernels", False):
        return original(self, layer)
    from sm12x_plugin.engines.sglang import moe

    scales = layer.w13_weight_scale_inv, layer.w2_weight_scale_inv
    return moe.quant_info(layer.w13_weight, layer.w2_weight, *scales)


def why_not_hooked(model: Model) -> str | None:
    if model.producer in ("native", "modelopt"):
        return None
    return f"SGLang loads {model.producer} checkpoints by a path that the plugin does not take"


MX_EXPERTS = Feature(
    compat.ENGINE,
    "MXFP4 and MXFP8 experts",
    tuple(
        Hook(f"{_METHOD}.{method}", ("self", "layer"), around, reason)
        for method, around, reason in (
            ("create_weights", _create_weights, "MX experts are offered to the plugin's kernels"),
            (
                "process_weights_after_loading_block_quant",
                _process_weights,
                "MX experts stay as loaded",
            ),
            ("get_triton_quant_info", _quant_info, "MX experts reach the plugin's kernels"),
        )
    ),
    needs=tuple(compat.MX_EXPERTS),
    builds_on=EXPERTS,
)
