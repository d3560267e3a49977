"""Every name that the plugin uses of vLLM's. `compat.X` imports X on first use."""

from typing import Any

from sm12x_plugin.engines.base import Engine, Name, names_in
from sm12x_plugin.engines.vllm.backends import BACKENDS, KERNELS, dense_as_loaded

TESTED = ("0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0")

CREATE_CONFIG = "vllm.engine.arg_utils:EngineArgs.create_engine_config"
LINEAR_KERNELS = "vllm.model_executor.kernels.linear"
LAYERS = "vllm.model_executor.layers"
_MOE = f"{LAYERS}.fused_moe"

# Without these, the plugin cannot tell whether it is enabled, or on which card.
BASICS = {
    **names_in("vllm.config", "get_current_vllm_config_or_none"),
    **names_in("vllm.platforms", "current_platform"),
}
_ARGUMENTS = names_in("vllm.engine.arg_utils", EngineArgs="additional_config moe_backend")
# For any layer.
SHARED = {
    "envs": Name(
        "vllm.envs:",
        "VLLM_BATCH_INVARIANT VLLM_ENABLE_V1_MULTIPROCESSING VLLM_WORKER_MULTIPROC_METHOD is_set",
    ),
    **names_in(
        "vllm.config",
        ParallelConfig="data_parallel_size enable_elastic_ep tensor_parallel_size",
        ModelConfig="is_moe original_max_model_len",
        SchedulerConfig="max_num_batched_tokens",
        VllmConfig="additional_config compilation_config kernel_config model_config "
        "parallel_config scheduler_config",
    ),
    **names_in("vllm.distributed", GroupCoordinator="cpu_group"),
    **names_in(
        "vllm.distributed.parallel_state",
        "get_ep_group",
        "get_tp_group",
        "model_parallel_is_initialized",
    ),
    **names_in(
        f"{LAYERS}.quantization.utils.quant_utils",
        "kMxfp4Static",
        "kMxfp8Dynamic",
        "kMxfp8Static",
        "kNvfp4Dynamic",
        "kNvfp4Static",
        GroupShape="row col PER_CHANNEL PER_TENSOR PER_TOKEN is_per_group",
        QuantKey="dtype scale scale2 symmetric",
        ScaleDesc="dtype group_shape static",
    ),
}
EXPERTS = {
    **SHARED,
    **names_in(
        f"{_MOE}.modular_kernel",
        FusedMoEActivationFormat="Standard",
        FusedMoEExperts="is_supported_config",
        FusedMoEExpertsModular="a1_scale activation_config block_shape g1_alphas g2_alphas "
        "moe_config per_act_token_quant quant_config w1_scale w2_scale",
    ),
    **names_in(
        f"{_MOE}.config",
        "FUSED_MOE_UNQUANTIZED_CONFIG",
        FusedMoEConfig="activation device dp_size experts_per_token has_bias hidden_dim in_dtype "
        "intermediate_size_per_partition moe_backend num_experts num_local_experts",
        FusedMoEParallelConfig="use_ag_rs_all2all_kernels use_all2all_kernels",
        FusedMoEQuantConfig="weight_quant_dtype",
    ),
    **names_in(
        f"{_MOE}.activation", ApplyMoEActivationConfig="alpha beta clamp_limit from_configs"
    ),
    **names_in(f"{_MOE}.topk_weight_and_reduce", "TopKWeightAndReduceNoOP"),
    **names_in(f"{_MOE}.experts.triton_moe", TritonExperts="moe_problem_size quant_dtype"),
    **names_in("vllm.utils.deep_gemm", "is_deep_gemm_e8m0_used"),
    **names_in(f"{_MOE}.utils", "moe_kernel_quantize_input"),
    **names_in("vllm.v1.worker.workspace", "current_workspace_manager"),
}
MXFP4 = {
    **names_in(f"{_MOE}.oracle.mxfp4", Mxfp4MoeBackend="B12X_MXFP4_MXFP8 DEEPGEMM_MXFP4 NONE"),
    **names_in(f"{LAYERS}.quantization.mxfp4", Mxfp4MoEMethod="maybe_roundup_sizes"),
}
MXFP8 = names_in(f"{_MOE}.oracle.fp8", Fp8MoeBackend="TRITON_MXFP8")
NVFP4 = {
    **names_in(f"{_MOE}.config", "nvfp4_w4a16_moe_quant_config"),
    **names_in(f"{_MOE}.oracle.nvfp4", "make_nvfp4_moe_kernel", NvFp4MoeBackend="MARLIN"),
    **names_in(f"{_MOE}.routed_experts", RoutedExperts="_expert_routing_tables"),
}
RUNNER = f"{_MOE}.runner.moe_runner"
_ROUTERS = f"{_MOE}.router"
_ROUTER = "e_score_correction_bias renormalize routed_scaling_factor scoring_func top_k"
MOE_BLOCK = {
    **names_in(
        RUNNER,
        "_moe_forward",
        MoERunner="_forward_entry _forward_impl _maybe_apply_routed_scale_to_output gate router "
        "routed_experts routed_scaling_factor shared_experts",
    ),
    **names_in(f"{_MOE}.runner.shared_experts", SharedExperts="_layer"),
    **names_in(f"{_ROUTERS}.base_router", BaseRouter="capture_fn"),
    **names_in(
        f"{_ROUTERS}.fused_topk_bias_router", FusedTopKBiasRouter=f"{_ROUTER} _hash_indices_table"
    ),
    **names_in(
        f"{_ROUTERS}.grouped_topk_router",
        GroupedTopKRouter=f"{_ROUTER} num_expert_group topk_group",
    ),
    **names_in(f"{_ROUTERS}.gate_linear", GateLinear="out_dtype"),
    "get_moe_padding_mask": Name(
        f"{_ROUTERS}.base_router:get_moe_padding_mask",
        formerly=f"{_ROUTERS}.fused_topk_router:_get_padding_mask",
    ),
    **names_in(f"{LAYERS}.activation", "SiluAndMul", SiluAndMulWithClamp="alpha beta swiglu_limit"),
    **names_in("vllm.forward_context", "set_forward_context"),
    "RoutedExperts": NVFP4["RoutedExperts"],
}
LINEAR = {
    **SHARED,
    **{
        name: Name(f"{LINEAR_KERNELS}:{name}", members, f"{LINEAR_KERNELS}:{former}")
        for name, former, members in (
            ("Fp8BlockLinearKernel", "Fp8BlockScaledMMLinearKernel", "weight_group_shape"),
            ("CutlassFp8BlockLinearKernel", "CutlassFp8BlockScaledMMKernel", "input_quant_key"),
            ("DeepGemmFp8BlockLinearKernel", "DeepGemmFp8BlockScaledMMKernel", "apply_input_quant"),
            (
                "Fp8LinearLayerConfig",
                "FP8ScaledMMLinearLayerConfig",
                "activation_quant_key out_dtype weight_quant_key weight_shape",
            ),
        )
    },
    **names_in(LINEAR_KERNELS, "is_supported_and_can_implement_kernel"),
    **names_in("vllm._custom_ops", "cutlass_scaled_mm"),
    **names_in("vllm.config", KernelConfig="linear_backend"),
    **names_in("vllm.model_executor.utils", "replace_parameter"),
    **names_in(f"{LAYERS}.quantization.input_quant_fp8", QuantFP8="forward_cuda"),
    **names_in(f"{LAYERS}.quantization.utils.fp8_utils", "w8a8_triton_block_scaled_mm"),
}
MXFP8_LINEAR = {
    **SHARED,
    **names_in("vllm.config", KernelConfig="linear_backend"),
    **names_in(
        f"{LAYERS}.fusion.quant_activation",
        "as_quantized_activation",
        QuantizedActivation="data orig_shape scale",
    ),
}
PACKED_LINEAR = MXFP8_LINEAR | names_in(
    f"{LAYERS}.quantization.utils.quant_utils", "kMxfp6E2M3Static", "kMxfp6E3M2Static"
)
O_PROJ = "vllm.models.deepseek_v4.nvidia.ops.o_proj"
WO_A = {"o_proj": Name(f"{O_PROJ}:", "compute_fp8_einsum_recipe deep_gemm_fp8_o_proj")}
V4_ATTENTION, V41_ATTENTION = (f"vllm.models.deepseek_{v}.attention" for v in ("v4", "v41"))
_MLA = "vllm.v1.attention.backends.mla"
_IN_A_LAYER = (
    "attn_sink compress_ratio compressor eps fused_wqa_wkv get_attn_backend get_kv_cache_config "
    "hidden_size indexer kv_cache kv_cache_dtype kv_norm max_model_len n_local_groups "
    "n_local_heads o_lora_rank prefix q_lora_rank q_norm rotary_emb swa_cache_layer "
    "topk_indices_buffer window_size wo_a wo_b wq_b"
)
_IN_AN_INDEXER = "indexer_op k_cache use_fp4_kv weights_proj wq_b"
_FOR_ATTENTION = {
    **SHARED,
    **names_in("vllm.distributed.communication_op", "tensor_model_parallel_all_reduce"),
    **names_in(f"{LAYERS}.linear", RowParallelLinear="reduce_results"),
    **names_in(
        f"{LAYERS}.sparse_attn_indexer",
        SparseAttnIndexer="candidate_block_size candidate_blocks candidate_write",
    ),
    **names_in(f"{_MLA}.indexer", DeepseekV32IndexerMetadata="block_table slot_mapping"),
    **names_in(
        f"{_MLA}.sparse_swa",
        DeepseekSparseSWAMetadata="decode_swa_indices decode_swa_lens max_decode_query_len "
        "num_decode_tokens num_prefills slot_mapping token_to_req_indices",
    ),
    **names_in(
        "vllm.v1.attention.backend",
        AttentionMetadataBuilder="build requires_block_table_width",
        CommonAttentionMetadata="block_table_tensor max_query_len max_seq_len num_actual_tokens "
        "num_reqs positions query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound "
        "slot_mapping",
    ),
    **names_in("vllm.config", CUDAGraphMode="PIECEWISE"),
    **names_in(
        "vllm.forward_context",
        "get_forward_context",
        "set_forward_context",
        ForwardContext="attn_metadata cudagraph_runtime_mode",
    ),
}
ATTENTION = {
    **_FOR_ATTENTION,
    **names_in(
        V4_ATTENTION,
        DeepseekV4Attention=_IN_A_LAYER,
        DeepseekV4Indexer=f"{_IN_AN_INDEXER} compressor",
    ),
    **names_in(
        "vllm.models.deepseek_v4.compressor",
        CompressorMetadata="block_table slot_mapping",
        DeepseekCompressor="ape fused_wkv_wgate norm state_cache",
    ),
    **names_in(
        "vllm.models.deepseek_v4.sparse_mla", DeepseekV4FlashMLAMetadata="block_table slot_mapping"
    ),
}
# V4.1's classes have the same names as V4's.
ATTENTION_OF_V41 = _FOR_ATTENTION | {
    f"V4.1's {name}": Name(f"vllm.models.deepseek_v41.{module}:{name}", attributes)
    for module, name, attributes in (
        (
            "attention",
            "DeepseekV4Attention",
            f"{_IN_A_LAYER} _static_forward_context compressed_cache_prefix",
        ),
        ("attention", "DeepseekV4Indexer", f"{_IN_AN_INDEXER} k_norm wk"),
        ("compressor", "CompressorMetadata", "slot_mapping"),
        ("compressor", "DeepseekCompressor", "fused_wkv_wgate norm state_cache"),
        ("sparse_mla", "DeepseekV4FlashMLAMetadata", "block_table slot_mapping"),
    )
}
# The leading parameters of `sparse_attn_indexer`.
INDEXER_PARAMETERS = (
    "hidden_states", "k_cache_prefix", "kv_cache", "q_quant", "q_scale", "k", "weights",
    "quant_block_size", "scale_fmt", "topk_tokens", "head_dim", "max_model_len", "total_seq_lens",
    "topk_indices_buffer",
)  # fmt: skip
INDEXER_LAYER = f"{LAYERS}.sparse_attn_indexer:SparseAttnIndexer"
INDEXER_BUILDER = f"{_MLA}.indexer:DeepseekV32IndexerMetadataBuilder"
INDEXER_SPLIT = {
    **SHARED,
    "get_forward_context": _FOR_ATTENTION["get_forward_context"],
    "IndexerLayer": Name(
        INDEXER_LAYER,
        "candidate_blocks candidate_write k_cache topk_indices_buffer",
    ),
    "IndexerBuilder": Name(INDEXER_BUILDER, "compress_ratio"),
    "IndexerMetadata": Name(
        f"{_MLA}.indexer:DeepseekV32IndexerMetadata",
        "num_decode_tokens num_decodes num_prefills prefill",
    ),
    **names_in(
        f"{_MLA}.indexer",
        DeepseekV32IndexerPrefillMetadata="chunks",
        DeepseekV32IndexerPrefillChunkMetadata="cu_seqlen_ke cu_seqlen_ks skip_kv_gather token_end "
        "token_start",
    ),
    "RequestLengths": Name(
        "vllm.v1.attention.backend:CommonAttentionMetadata",
        "query_start_loc_cpu seq_lens_cpu_upper_bound",
    ),
    "ContextParallelism": Name(
        "vllm.config:ParallelConfig", "decode_context_parallel_size prefill_context_parallel_size"
    ),
    "GatheringGroup": Name(
        "vllm.distributed:GroupCoordinator",
        "all_gatherv device device_communicator rank_in_group unique_name world_size",
    ),
}
COMPILER = {
    "flashinfer_utils": Name("vllm.utils.flashinfer:", "has_flashinfer"),
    "envs": SHARED["envs"],
}
LINKS = {
    **COMPILER,
    "ParallelSizes": Name(
        "vllm.config:ParallelConfig",
        "assigned_physical_gpu_ids data_parallel_size disable_custom_all_reduce "
        "distributed_executor_backend nnodes tensor_parallel_size world_size",
    ),
}
ALL_REDUCE = {
    "envs": SHARED["envs"],
    **names_in(
        "vllm.distributed.device_communicators.pynccl",
        PyNcclCommunicator="all_gather group_end group_start recv send",
    ),
}
MEMORY = {
    "ModelConfig": SHARED["ModelConfig"],
    **names_in("vllm.config", CacheConfig="gpu_memory_utilization kv_cache_memory_bytes"),
    **names_in("vllm.platforms.interface", Platform="is_device_capability_family"),
}
_WEIGHT_CACHE = {
    "WeightCacheKey": Name(
        "vllm.preload.protocol:WeightCacheKey",
        "vllm_version",
        "vllm.model_executor.model_loader.weight_cache.protocol:WeightCacheKey",
    )
}
# For timing vLLM's layers outside a server. No feature needs them.
_STANDALONE = {
    "parallel_state": Name("vllm.distributed.parallel_state:", "_TP"),
    **names_in("vllm.config", "CompilationConfig", "set_current_vllm_config"),
    **names_in("vllm.utils.torch_utils", "set_default_torch_dtype"),
    **names_in("vllm.v1.worker.workspace", "init_workspace_manager"),
    **names_in(f"{_MOE}.layer", "FusedMoEFactory"),
    **names_in(f"{LAYERS}.linear", "ReplicatedLinear"),
    **names_in(
        "vllm.model_executor.kernels.mhc.tilelang",
        "mhc_fused_post_pre_tilelang",
        "mhc_fused_post_pre_delayed_tilelang",
    ),
}
_LOADERS = "vllm.model_executor.model_loader"
# For doctor's dry run. No feature needs them.
_DRY_RUN = {
    "linear_kernels": Name(f"{LINEAR_KERNELS}:"),
    "pynvml": Name("vllm.third_party.pynvml:"),
    "registry": Name("vllm.model_executor.models.registry:", "_run_in_subprocess"),
    "base_loader": Name(f"{_LOADERS}.base_loader:", "initialize_model"),
    **names_in(_LOADERS, "get_model_loader", DefaultModelLoader="_get_weights_iterator"),
    **names_in("vllm.engine.arg_utils", "AsyncEngineArgs"),
    **names_in("vllm.entrypoints.cli.serve", "ServeSubcommand"),
    **names_in("vllm.plugins", "load_general_plugins"),
    **names_in("vllm.tool_parsers", "ToolParserManager"),
    **names_in("vllm.usage.usage_lib", "UsageContext"),
    **names_in("vllm.utils.argparse_utils", "FlexibleArgumentParser"),
    **names_in("vllm.v1.engine.core", "EngineCore"),
    **names_in("vllm.v1.executor.uniproc_executor", UniProcExecutor="_distributed_args"),
    **names_in("vllm.v1.worker.gpu_worker", Worker="requested_memory"),
}

_FOR_EXPERTS = EXPERTS | MXFP4 | MXFP8 | NVFP4 | MOE_BLOCK
_FOR_LAYERS = _FOR_EXPERTS | LINEAR | PACKED_LINEAR | _WEIGHT_CACHE | _STANDALONE
_FOR_LAYERS |= ATTENTION | ATTENTION_OF_V41 | INDEXER_SPLIT
_NAMES = BASICS | _ARGUMENTS | COMPILER | LINKS | ALL_REDUCE | MEMORY | WO_A | _FOR_LAYERS
ENGINE = Engine("vLLM", "vllm", TESTED, _NAMES | _DRY_RUN, KERNELS, BACKENDS, dense_as_loaded)
log_once = ENGINE.log


def __getattr__(name: str) -> Any:
    return ENGINE.load(name)
