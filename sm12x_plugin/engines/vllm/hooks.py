"""The places at which vLLM's layers reach our kernels."""

from collections.abc import Iterable
from functools import partial

from sm12x_plugin.core import source
from sm12x_plugin.engines.enable import merged_nvfp4_feature, mhc_hook
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import ENGINE

_REGISTRY = "vllm.platforms.interface:Platform.get_moe_backends"
_ORACLE = f"{compat.LAYERS}.fused_moe.oracle"
_QUANTIZATION = f"{compat.LAYERS}.quantization"
_COMPRESSED = f"{_QUANTIZATION}.compressed_tensors"
_COMPRESSED_MOE = f"{_COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe_w4a4"
_MOE = ENGINE.ours("ops.moe_loading")
_LAYER = "self", "layer"
_OFFERED = "are offered to the plugin's kernels"
_FIRST = f"FP8 MoE layers {_OFFERED} first"


def _lacks(target: str) -> bool:
    return not source.has(target)


def _shared_experts(method: str, layout: str) -> Hook:
    batch = "x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input"
    reason = f"experts in {layout} layout go to the faster kernel at each batch size"
    return Hook(f"{method}.apply", (*_LAYER, *batch), f"{_MOE}:apply_shared", reason)


def _after_loading(kernel: str) -> str:
    return f"{compat.LINEAR_KERNELS}.{kernel}LinearKernel.process_weights_after_loading"


def _dense_hooks(*families: str) -> tuple[Hook, ...]:
    """Return a hook for each row of the table that names a kernel class in these formats."""
    return tuple(
        Hook(
            _after_loading(f"{row.formats}.{row.kernel}"),
            _LAYER,
            ENGINE.ours("ops.linear:process"),
            f"linear layers that would go to {row.kernel.partition(':')[2]} {_OFFERED}",
            first=(row,),
        )
        for row in ENGINE.backends
        if row.kernel and row.formats in families
    )


EXPERTS = Feature(
    ENGINE,
    "FP8 experts",
    (
        Hook(_REGISTRY, ("cls",), f"{_MOE}:offer_fp8", _FIRST, partial(source.has, _REGISTRY)),
        # Older releases have no registry, so the class goes by the name of the Triton backend,
        # which leaves weights as they were loaded.
        Hook(
            f"{_ORACLE}.fp8:_get_priority_backends",
            ("moe_config", "weight_key", "activation_key"),
            f"{_MOE}:promote_triton",
            _FIRST,
            partial(_lacks, _REGISTRY),
        ),
        Hook(
            f"{_ORACLE}.fp8:backend_to_kernel_cls",
            ("backend",),
            f"{_MOE}:precede_triton",
            _FIRST,
            partial(_lacks, _REGISTRY),
        ),
    ),
    needs=tuple(compat.EXPERTS),
    subclasses={ENGINE.ours("ops.moe:Sm12xExperts"): "FusedMoEExpertsModular"},
)
_DEEPSEEKS = f"{_QUANTIZATION}.mxfp4:Mxfp4MoEMethod"
# Newer releases derive the other methods from DeepSeek's, by way of this class.
_has_own_constructor = partial(_lacks, f"{_QUANTIZATION}.mxfp4:PackedMxfp4MoEMethod")
MXFP4_EXPERTS = Feature(
    ENGINE,
    "MXFP4 experts",
    (
        _shared_experts(_DEEPSEEKS, "DeepGEMM's"),
        *(
            Hook(
                f"{method}.__init__",
                ("self", "moe"),
                f"{_MOE}:offer_mxfp4",
                f"MXFP4 experts in {layout} layout {_OFFERED}",
                _has_own_constructor if method != _DEEPSEEKS else lambda: True,
                first=(method.partition(":")[2],),
            )
            for layout, method in (
                ("DeepSeek's", _DEEPSEEKS),
                (
                    "compressed-tensors'",
                    f"{_COMPRESSED_MOE}_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod",
                ),
                ("AutoRound's", f"{_QUANTIZATION}.inc.schemes.inc_mxfp4_moe:INCMxfp4MoEMethod"),
            )
        ),
    ),
    needs=tuple(compat.MXFP4),
    builds_on=EXPERTS,
)
# The oracle's entry point is imported by name where it is used. This function is looked up late.
_MXFP8 = Hook(
    f"{_ORACLE}.mxfp8:_select_kernel_cls",
    ("backend", "config"),
    f"{_MOE}:offer_mxfp8",
    f"MXFP8 experts {_OFFERED}",
)
MXFP8_EXPERTS = Feature(ENGINE, "MXFP8 experts", (_MXFP8,), tuple(compat.MXFP8), builds_on=EXPERTS)
NVFP4_EXPERTS = Feature(
    ENGINE,
    "NVFP4 experts",
    tuple(
        hook
        for method in (
            f"{_QUANTIZATION}.modelopt:ModelOptNvFp4FusedMoE",
            f"{_COMPRESSED_MOE}_nvfp4:CompressedTensorsW4A4Nvfp4MoEMethod",
        )
        for hook in (
            Hook(
                f"{method}.process_weights_after_loading",
                _LAYER,
                f"{_MOE}:process_nvfp4",
                f"NVFP4 experts {_OFFERED}",
            ),
            _shared_experts(method, "FlashInfer's"),
        )
    ),
    needs=tuple(compat.NVFP4),
    builds_on=EXPERTS,
)
# Older releases have no step after a runner has loaded.
_RUNNER_LOADED = f"{compat.RUNNER}:MoERunner.process_weights_after_loading"
MOE_BLOCK = Feature(
    ENGINE,
    "the MoE block",
    (
        Hook(
            _RUNNER_LOADED,
            ("self",),
            ENGINE.ours("ops.moe_block:take"),
            "small batches run the router, the shared expert and the routed ones as one op",
            partial(source.has, _RUNNER_LOADED),
        ),
    ),
    needs=tuple(compat.MOE_BLOCK),
    builds_on=EXPERTS,
)

_BLOCKS = ENGINE.ours("ops.block_linear")
LINEAR = Feature(
    ENGINE,
    "block-FP8 linear layers",
    (
        Hook(
            f"{compat.LINEAR_KERNELS}:choose_scaled_mm_linear_kernel",
            ("config", "possible_kernels"),
            f"{_BLOCKS}:offer",
            f"block-FP8 linear layers {_OFFERED} first",
        ),
    ),
    needs=tuple(compat.LINEAR),
    subclasses={
        f"{_BLOCKS}:Sm12xLinearKernel": "Fp8BlockLinearKernel",
        f"{_BLOCKS}:Sm12xDeepGemmLinearKernel": "DeepGemmFp8BlockLinearKernel",
    },
)
MXFP8_LINEAR = Feature(
    ENGINE, "MXFP8 linear layers", _dense_hooks("mxfp8"), tuple(compat.MXFP8_LINEAR)
)
PACKED_LINEAR = Feature(
    ENGINE,
    "NVFP4, MXFP4 and MX-FP6 linear layers",
    _dense_hooks("nvfp4", "mxfp4", "mxfp6"),
    tuple(compat.PACKED_LINEAR),
)
MERGED_NVFP4 = merged_nvfp4_feature(
    ENGINE,
    {
        f"{_QUANTIZATION}.modelopt:ModelOptLinearMethod": "apply",
        f"{_QUANTIZATION}.quark.schemes.quark_nvfp4:QuarkNVFP4": "apply_weights",
        f"{_COMPRESSED}.schemes.compressed_tensors_w4a4_nvfp4:"
        "CompressedTensorsW4A4Fp4": "apply_weights",
    },
)
WO_A = Feature(
    ENGINE,
    "DeepSeek-V4's wo_a",
    (
        Hook(
            f"{compat.O_PROJ}:fp8_einsum",
            (),
            ENGINE.ours("ops.wo_a:einsum"),
            "DeepSeek-V4's wo_a goes to the faster kernel at each batch size",
        ),
        Hook(
            _after_loading("mxfp8.emulation:EmulationMxfp8"),
            _LAYER,
            ENGINE.ours("ops.wo_a:keep_in_fp8"),
            "DeepSeek-V4.1's wo_a stays in FP8, on the plugin's kernels",
        ),
        Hook(
            f"{compat.O_PROJ}:compute_fp8_einsum_recipe",
            ("block_size",),
            ENGINE.ours("ops.wo_a:recipe"),
            "the input of DeepSeek-V4.1's wo_a is quantized to MXFP8 on every card",
        ),
    ),
    needs=(*compat.MXFP8_LINEAR, *compat.WO_A),
)

_POST_PRE = "vllm.models.deepseek_v4.nvidia.model:mhc_fused_post_pre_tilelang"
# Only newer releases have this variant.
_REUSING = f"{_POST_PRE}_reuse_residual"
_DELAYED = "vllm.models.deepseek_v41.nvidia.ops.mhc:mhc_fused_post_pre_delayed_tilelang"
MHC = Feature(
    ENGINE,
    "DeepSeek-V4's hyper-connections",
    (
        mhc_hook(ENGINE, _POST_PRE),
        mhc_hook(ENGINE, _REUSING, partial(source.has, _REUSING), "post_pre_reusing"),
        mhc_hook(ENGINE, _DELAYED),
    ),
    needs=tuple(compat.SHARED),
    op="mhc",
)


def _attention(model: str, module: str, needs: Iterable[str], builds_on: Feature) -> Feature:
    layer = f"{module}:DeepseekV4Attention"
    hook = Hook(
        f"{layer}.forward",
        ("self", "positions", "hidden_states"),
        ENGINE.ours("ops.attention:forward"),
        "batches that only decode run a layer's projections, indexer and attention as one op",
        # In older releases, the layer cannot say which metadata its caches need.
        partial(source.has, f"{layer}.get_kv_cache_config"),
    )
    title = f"DeepSeek-{model}'s attention"
    return Feature(ENGINE, title, (hook,), tuple(needs), builds_on=builds_on, op="attention")


ATTENTION = _attention("V4", compat.V4_ATTENTION, compat.ATTENTION, LINEAR)
V41_ATTENTION = _attention("V4.1", compat.V41_ATTENTION, compat.ATTENTION_OF_V41, MXFP8_LINEAR)

FEATURES = (
    *(EXPERTS, MXFP4_EXPERTS, MXFP8_EXPERTS, NVFP4_EXPERTS, MOE_BLOCK),
    *(LINEAR, MXFP8_LINEAR, PACKED_LINEAR, MERGED_NVFP4, WO_A, MHC, ATTENTION, V41_ATTENTION),
)
