"""The places at which SGLang's layers reach our kernels."""

from functools import partial

from sm12x_plugin.core import source
from sm12x_plugin.engines.enable import merged_nvfp4_feature, mhc_hook
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import ENGINE

_QUANTIZATION = f"{compat.LAYERS}.quantization"
_MODELOPT = f"{_QUANTIZATION}.modelopt_quant"
_COMPRESSED = f"{_QUANTIZATION}.compressed_tensors.schemes.compressed_tensors"
_LOADING, _LINEAR = ENGINE.ours("ops.moe_loading"), ENGINE.ours("ops.linear")
_LAYER, _PROCESS = ("self", "layer"), "process_weights_after_loading"
_OFFERED = "are offered to the plugin's kernels"
_FASTER = "go to the faster kernel at each batch size"

# Inside SGLang's custom op, and looked up at each call. The runner's own entry point is not:
# a table holds that function from import on, so a hook on it would never fire.
FUSED_EXPERTS = Hook(
    f"{compat.LAYERS}.moe.moe_runner.triton_utils.fused_moe:fused_experts_impl",
    ("hidden_states", "w1", "w2", "topk_weights", "topk_ids"),
    ENGINE.ours("ops.moe:fused_experts"),
    "FP8 MoE layers on the Triton runner go to the plugin's kernels",
    keywords=(
        "inplace", "use_fp8_w8a8", "per_channel_quant", "w1_scale", "w2_scale", "a1_scale",
        "a2_scale", "block_shape", "activation", "gemm1_alpha", "gemm1_limit", "swiglu_limit",
        "gate_up_interleaved", "apply_router_weight_on_input", "routed_scaling_factor",
        "no_combine", "filter_expert",
    ),
)  # fmt: skip
EXPERTS = Feature(ENGINE, "FP8 experts", (FUSED_EXPERTS,), tuple(compat.EXPERTS))
MX_EXPERTS = Feature(
    ENGINE,
    "MXFP4 and MXFP8 experts",
    tuple(
        Hook(f"{_QUANTIZATION}.fp8:Fp8MoEMethod.{method}", _LAYER, f"{_LOADING}:{ours}", reason)
        for method, ours, reason in (
            ("create_weights", "offer_mx", f"MX experts {_OFFERED}"),
            (f"{_PROCESS}_block_quant", "process_mx", "MX experts stay as loaded"),
            ("get_triton_quant_info", "mx_quant_info", "MX experts reach the plugin's kernels"),
        )
    ),
    needs=tuple(compat.MX_EXPERTS),
    builds_on=EXPERTS,
)
SHARED_MXFP4 = Feature(
    ENGINE,
    "MXFP4 experts beside FlashInfer's",
    tuple(
        Hook(
            f"{compat.FLASHINFER_MXFP4}:Mxfp4FlashinferCutlassMoEMethod.{method}",
            parameters,
            f"{_LOADING}:{ours}",
            f"MXFP4 experts in FlashInfer's layout {reason}",
        )
        for method, parameters, ours, reason in (
            (_PROCESS, _LAYER, "process_mxfp4", _OFFERED),
            ("apply", (*_LAYER, "dispatch_output"), "apply_served", _FASTER),
        )
    ),
    needs=tuple(compat.SHARED_MXFP4),
)
# Older releases lack the classes for weight-only checkpoints, and the check of the shape.
_WEIGHT_ONLY_EXPERTS = f"{_COMPRESSED}_w4a16_nvfp4_moe:CompressedTensorsW4A16Nvfp4MoE"
_WEIGHT_ONLY_LINEAR = f"{_COMPRESSED}_w4a16_nvfp4:CompressedTensorsW4A16Fp4"
_SHAPE_CHECK = f"{_MODELOPT}:_check_implicit_cutlass_gated_rows"
# Each with the name of its product.
NVFP4_METHODS = {
    f"{_MODELOPT}:ModelOptNvFp4FusedMoEMethod": "apply",
    f"{_COMPRESSED}_w4a4_nvfp4_moe:CompressedTensorsW4A4Nvfp4MoE": "apply_weights",
    _WEIGHT_ONLY_EXPERTS: "apply_weights",
}
NVFP4_EXPERTS = Feature(
    ENGINE,
    "NVFP4 experts",
    (
        *(
            Hook(
                f"{method}.{name}",
                parameters,
                f"{_LOADING}:{ours}",
                f"NVFP4 experts {reason}",
                partial(source.has, method) if method == _WEIGHT_ONLY_EXPERTS else lambda: True,
            )
            for method, apply in NVFP4_METHODS.items()
            for name, parameters, ours, reason in (
                (_PROCESS, _LAYER, "process_nvfp4", _OFFERED),
                (apply, (*_LAYER, "dispatch_output"), "apply_served", _FASTER),
            )
        ),
        # The launcher's gate has refused the sizes that our kernels would not take.
        Hook(
            _SHAPE_CHECK,
            ("intermediate_size_per_partition",),
            lambda original, intermediate_size_per_partition: None,
            "NVFP4 experts of a size that FlashInfer rejects are loaded for the plugin's kernels",
            partial(source.has, _SHAPE_CHECK),
        ),
    ),
    needs=tuple(compat.NVFP4_EXPERTS),
)

_BLOCKS = Hook(
    f"{_QUANTIZATION}.fp8_utils:dispatch_w8a8_block_fp8_linear",
    ("weight_block_size",),
    f"{_LINEAR}:dispatch_blocks",
    f"block-FP8 linear layers {_FASTER}",
)
LINEAR = Feature(ENGINE, "block-FP8 linear layers", (_BLOCKS,), tuple(compat.LINEAR))
MXFP8_LINEAR = Feature(
    ENGINE,
    "MXFP8 linear layers",
    (
        Hook(
            f"{_QUANTIZATION}.fp8_utils:dispatch_w8a8_mxfp8_linear",
            (),
            f"{_LINEAR}:dispatch_mxfp8",
            f"MXFP8 linear layers in FlashInfer's layout {_FASTER}",
        ),
        Hook(
            f"{_QUANTIZATION}.fp8:Fp8LinearMethod.{_PROCESS}",
            _LAYER,
            f"{_LINEAR}:process_mx_blocks",
            "linear layers in UE8M0 blocks of 32 x 32 go to the plugin's MXFP8 kernels",
        ),
    ),
    needs=tuple(compat.MXFP8_LINEAR),
)
_MODELOPT_LINEAR = (
    f"{_MODELOPT}:ModelOptFp4LinearMethod",
    f"{_MODELOPT}:ModelOptNvFp4A16LinearMethod",
)
NVFP4_LINEAR = Feature(
    ENGINE,
    "NVFP4 linear layers",
    tuple(
        Hook(f"{method}.{name}", parameters, f"{_LINEAR}:{ours}", f"NVFP4 linear layers {reason}")
        for method in _MODELOPT_LINEAR
        for name, parameters, ours, reason in (
            (_PROCESS, _LAYER, "process_nvfp4", _OFFERED),
            ("apply", (*_LAYER, "x", "bias"), "apply_nvfp4", _FASTER),
        )
    ),
    needs=tuple(compat.NVFP4_LINEAR),
)
MERGED_NVFP4 = merged_nvfp4_feature(
    ENGINE,
    {
        **dict.fromkeys(_MODELOPT_LINEAR, "apply"),
        f"{_COMPRESSED}_w4a4_nvfp4:CompressedTensorsW4A4Fp4": "apply_weights",
        _WEIGHT_ONLY_LINEAR: "apply_weights",
    },
    newer=_WEIGHT_ONLY_LINEAR,
)
# Before 0.5.23 the model calls DeepGEMM inline, so there is nothing to hook.
_EINSUM = "sglang.srt.models.deepseek_v4:_fp8_wo_a_einsum"
WO_A_EINSUM = Hook(
    _EINSUM,
    ("o_fp8", "o_s", "weight", "weight_scale", "recipe", "out"),
    f"{_LINEAR}:wo_a_einsum",
    "DeepSeek-V4's wo_a goes to the plugin's kernels where DeepGEMM cannot run it",
    partial(source.has, _EINSUM),
)
WO_A = Feature(ENGINE, "DeepSeek-V4's wo_a", (WO_A_EINSUM,))

_POST_PRE = mhc_hook(ENGINE, "sglang.kernels.ops.layernorm.mhc:mhc_fused_post_pre")
MHC = Feature(
    ENGINE, "DeepSeek-V4's hyper-connections", (_POST_PRE,), tuple(compat.EXPERTS), op="mhc"
)

# Older releases have no method for the router alone, which the start's check needs.
_ROUTER = f"{compat.DEEPSEEK}:DeepseekV2MoE.gate_and_topk"
MOE_BLOCK = Feature(
    ENGINE,
    "the MoE block",
    tuple(
        Hook(
            f"{compat.DEEPSEEK}:DeepseekV2MoE.{method}",
            ("self", "hidden_states", "gemm_output_zero_allocator", "input_ids"),
            ENGINE.ours("ops.moe_block:forward"),
            "small batches run the router, the shared expert and the routed ones as one op",
            partial(source.has, _ROUTER),
            keywords=("input_ids_global", "use_vision_topk", "leave_output_sum"),
        )
        for method in ("forward_normal", "forward_normal_dual_stream")
    ),
    needs=tuple(compat.MOE_BLOCK),
    builds_on=EXPERTS,
)

# MERGED_NVFP4 comes after NVFP4_LINEAR, so that it is the outer of their hooks on one method.
FEATURES = (
    *(EXPERTS, MX_EXPERTS, SHARED_MXFP4, NVFP4_EXPERTS),
    *(LINEAR, MXFP8_LINEAR, NVFP4_LINEAR, MERGED_NVFP4, WO_A, MHC, MOE_BLOCK),
)
