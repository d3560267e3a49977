"""The seams at which SGLang builds a layer of MXFP4 or MXFP8 experts, before it repacks them."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.hooks import Hook
from sm12x_plugin.engines.sglang import compat, selection
from sm12x_plugin.policy.ops import Options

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

        from sm12x_plugin.engines.sglang import mx

        self.on_sm12x_kernels = mx.takes(layer, Options.from_environment())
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
    from sm12x_plugin.engines.sglang import mx

    scales = layer.w13_weight_scale_inv, layer.w2_weight_scale_inv
    return mx.quant_info(layer.w13_weight, layer.w2_weight, *scales)


def producer_problem(model: Model) -> str | None:
    if model.producer in ("native", "modelopt"):
        return None
    return f"SGLang loads {model.producer} checkpoints by a path that the plugin does not take"


FEATURE = Feature(
    compat.ENGINE,
    "MXFP4 and MXFP8 experts",
    tuple(
        Hook(f"{_METHOD}.{method}", ("self", "layer"), around, reason, borrows_name=True)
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
    builds_on=selection.EXPERTS,
)
