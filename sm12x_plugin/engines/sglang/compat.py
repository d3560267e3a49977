"""Every name that the plugin uses of SGLang's. `compat.X` imports X on first use."""

from typing import Any

from sm12x_plugin.engines.base import Engine, Name, names_in
from sm12x_plugin.engines.sglang.backends import BACKENDS, KERNELS, dense_as_loaded

TESTED = ("0.5.21", "0.5.22", "0.5.23", "1.0.1")

ARGUMENTS = "sglang.srt.arg_groups"
LAYERS = "sglang.srt.layers"
_FIELDS = f"{ARGUMENTS}.fields"

_REGISTRY = names_in("sglang.srt.plugins.hook_registry", HookRegistry="register", HookType="AROUND")
_WORKER = {
    **names_in("sglang.srt.batch_invariant_ops", "is_batch_invariant_mode_enabled"),
    **names_in(
        "sglang.srt.runtime_context",
        "get_exec",
        "get_parallel",
        "get_schedule",
        "get_spec",
    ),
    **names_in(
        f"{_FIELDS}.schedule",
        Schedule="chunked_prefill_size max_prefill_tokens mem_fraction_static",
    ),
    **names_in(
        f"{_FIELDS}.spec",
        Spec="speculative_algorithm speculative_moe_runner_backend speculative_num_draft_tokens",
    ),
    **names_in("sglang.srt.distributed.parallel_state", "model_parallel_is_initialized"),
    **names_in("sglang.srt.environ", "envs", Envs="SGLANG_OPT_MOE_QUANT_ONCE"),
    **names_in(
        f"{_FIELDS}.exec_",
        ExecFeatures="enable_memory_saver enable_return_routed_experts",
        ExecMoe="disable_shared_experts_fusion ep_dispatch_algorithm "
        "expert_distribution_recorder_mode moe_a2a_backend moe_runner_backend",
        ExecGraph="cuda_graph_config",
        ExecKernel="attention_backend decode_attention_backend disable_flashinfer_autotune "
        "dsa_decode_backend dsa_prefill_backend prefill_attention_backend "
        "fp4_gemm_runner_backend fp8_gemm_runner_backend",
    ),
}
EXPERTS = {
    **_WORKER,
    **names_in(
        "sglang.srt.distributed.device_communicators.pynccl_allocator",
        "is_symmetric_memory_enabled",
    ),
}
MX_EXPERTS = {
    **names_in("sglang.srt.runtime_context", "get_lora"),
    **names_in(f"{LAYERS}.moe.utils", "get_moe_a2a_backend", "get_moe_runner_backend"),
    **names_in(
        f"{LAYERS}.moe.moe_runner.base",
        MoeRunnerConfig="activation gate_up_interleaved gemm1_alpha gemm1_clamp_limit hidden_size "
        "intermediate_size_per_partition is_gated num_experts num_local_experts params_dtype "
        "swiglu_limit top_k",
    ),
    **names_in(
        f"{LAYERS}.moe.moe_runner.triton",
        TritonMoeQuantInfo="block_shape use_fp8_w8a8 w13_scale w13_weight w2_scale w2_weight",
    ),
    **names_in(
        f"{LAYERS}.quantization.fp8",
        Fp8MoEMethod="convert_mxfp8_to_block dequant_fp4_to_fp8 is_fp4_expert use_mxfp8",
        Fp8Config="is_checkpoint_fp8_serialized",
    ),
}
NVFP4_EXPERTS = {
    **EXPERTS,
    **MX_EXPERTS,
    **names_in(f"{LAYERS}.moe.utils", "should_use_flashinfer_cutlass_moe_fp4_allgather"),
    **names_in(f"{LAYERS}.moe.topk", "StandardTopKOutput"),
    **names_in(
        f"{LAYERS}.moe.token_dispatcher.standard", "StandardCombineInput", "StandardDispatchOutput"
    ),
}
FLASHINFER_MXFP4 = f"{LAYERS}.quantization.mxfp4_flashinfer_cutlass_moe"
SHARED_MXFP4 = {
    **NVFP4_EXPERTS,
    **names_in("sglang.srt.runtime_context", "get_server_args"),
    **names_in(
        FLASHINFER_MXFP4,
        Mxfp4FlashinferCutlassMoEMethod="_use_mxfp8_act_scaling load_up_proj_weight_first",
    ),
}
DEEPSEEK = "sglang.srt.models.deepseek_v2"
MOE_BLOCK = {
    **NVFP4_EXPERTS,
    **names_in(
        DEEPSEEK,
        "MergedMoEOutput",
        DeepseekV2MLP="swiglu_limit",
        DeepseekV2MoE="_finalize_normal_output _shared_expert_tp1 alt_stream gate_and_topk is_hash "
        "routed_scaling_factor_fused_in_topk top_k",
        MoEGate="e_score_correction_bias e_score_correction_bias_vl",
    ),
    **names_in(f"{LAYERS}.moe.fused_moe_triton", "FusedMoE"),
    **names_in(f"{LAYERS}.moe.hash_topk", HashTopK="routing_inputs score_func tid2eid"),
    **names_in(
        f"{LAYERS}.moe.topk",
        "is_expert_remapping_enabled",
        "routing_simulation_enabled",
        TopK="routing_inputs topk_config",
    ),
    **names_in("sglang.srt.model_executor.forward_context", "set_forward_context"),
}
NVFP4_LINEAR = _WORKER | names_in(f"{LAYERS}.quantization.fp4_utils", "get_fp4_gemm_runner_backend")
LINEAR = {
    **_WORKER,
    **names_in(
        f"{LAYERS}.quantization.fp8_utils",
        "cutlass_w8a8_block_fp8_linear_with_fallback",
        "triton_w8a8_block_fp8_linear",
    ),
}
MXFP8_LINEAR = {
    **LINEAR,
    **names_in(f"{LAYERS}.quantization.fp8_utils", "flashinfer_mxfp8_blockscaled_linear"),
}
ALL_REDUCE = {
    **_WORKER,
    **names_in(
        "sglang.srt.distributed.parallel_state",
        GroupCoordinator="_all_gather_into_tensor _all_to_all_single",
    ),
}
RESULTS = {
    **_WORKER,
    **names_in("sglang.srt.runtime_context", "get_observability"),
    "ServingScheduler": Name("sglang.srt.managers.scheduler:Scheduler", "run_batch"),
}
V4_INDEXER = f"{LAYERS}.attention.dsv4.indexer"
V4_BACKEND = f"{LAYERS}.attention.deepseek_v4_backend"
V4_INDEXER_PARAMETERS = "self", "x", "q_lora", "c4_indexer", "forward_batch"
V41_INDEXER_PARAMETERS = "self", "layer", "x", "q_lora", "req", "pos", "forward_batch"
INDEXER_SPLIT = {
    **_WORKER,
    **names_in(V4_INDEXER, "get_global_indexer_capturer", C4Indexer="index_topk n_heads"),
    **names_in(V4_BACKEND, DSV4AttnMetadata="c4_sparse_page_indices c4_sparse_raw_indices"),
    **names_in(
        f"{LAYERS}.attention.dsv4.metadata",
        PagedIndexerMetadata="compress_ratio compressed_seq_lens use_prefill_cuda_graph "
        "use_topk_v2",
    ),
    **names_in(
        "sglang.srt.model_executor.forward_batch_info",
        ForwardBatch="extend_seq_lens_cpu forward_mode seq_lens_cpu",
        ForwardMode="is_extend_without_speculative",
    ),
    "IndexerSwitches": Name("sglang.srt.environ:Envs", "SGLANG_OPT_USE_TILELANG_INDEXER"),
    "GatheringGroup": Name(
        "sglang.srt.distributed.parallel_state:GroupCoordinator",
        "all_gatherv cpu_group device pynccl_comm rank_in_group unique_name world_size",
    ),
}
# The launcher's arguments are the fields of these classes.
LAUNCHER = {
    **_WORKER,
    **names_in(f"{ARGUMENTS}.model_override_base", "model_config_of", "resolving_view"),
    **names_in(f"{ARGUMENTS}.overrides", "declare_resolution"),
    **names_in(
        "sglang.srt.configs.model_config", ModelConfig="dtype hf_config is_fp4_experts model_path"
    ),
    **names_in(f"{_FIELDS}.device", Device="base_gpu_id device gpu_id_step"),
    **names_in(
        f"{_FIELDS}.exec_",
        ExecComm="disable_custom_all_reduce enable_symm_mem",
        ExecDeterministic="enable_deterministic_inference",
    ),
    **names_in(f"{_FIELDS}.lora", Lora="enable_lora lora_paths"),
    **names_in(f"{_FIELDS}.model", Model="download_dir kv_cache_dtype load_format quantization"),
    **names_in(
        f"{_FIELDS}.parallel",
        Parallel="dcp_size dp_size ep_size moe_dp_size nnodes pp_size tp_size",
    ),
}
SWITCHES = {
    "model_hook": Name(f"{ARGUMENTS}.model_hook:"),
    **names_in(f"{LAYERS}.deep_gemm_wrapper.configurer", "DEEPGEMM_SCALE_UE8M0"),
}
MEMORY = {
    **_WORKER,
    **names_in("sglang.srt.runtime_context", "get_context", "get_server_args"),
    **names_in(f"{_FIELDS}.exec_", ExecOffload="offload_group_size"),
    **names_in(
        "sglang.srt.model_executor.model_runner",
        "get_available_gpu_memory",
        ModelRunner="is_draft_worker mem_fraction_static pre_model_load_memory",
    ),
}
ATTENTION = names_in(f"{_FIELDS}.memory", Memory="enable_hisparse")
# For timing SGLang's layers outside a server. No feature needs them.
_STANDALONE = {
    "fused_moe": Name(f"{LAYERS}.moe.moe_runner.triton_utils.fused_moe:"),
    "quantization": Name(f"{LAYERS}.quantization:"),
    **names_in("sglang.srt.configs.load_config", "LoadConfig"),
    **names_in("sglang.srt.model_loader.loader", "_get_quantization_config"),
    **names_in("sglang.srt.plugins", "load_plugins"),
    **names_in("sglang.srt.runtime_context", "publish"),
    **names_in("sglang.srt.server_args", "prepare_server_args"),
    **names_in(f"{LAYERS}.linear", "ReplicatedLinear"),
    **names_in("sglang.kernels.ops.layernorm.mhc", "mhc_fused_post_pre"),
    **names_in(f"{LAYERS}.moe.fused_moe_triton", "FusedMoE"),
    **names_in(f"{LAYERS}.moe.utils", "initialize_moe_config"),
    **names_in(f"{LAYERS}.quantization.fp4_utils", "initialize_fp4_gemm_config"),
    **names_in(f"{LAYERS}.quantization.fp8_utils", "initialize_fp8_gemm_config"),
}
# For doctor's dry run. No feature needs them.
_DRY_RUN = {
    "loader": Name("sglang.srt.model_loader.loader:", "DefaultModelLoader get_model_loader"),
    "get_nvgpu_memory_capacity": Name(
        "sglang.srt.utils.device:get_nvgpu_memory_capacity",
        formerly="sglang.srt.utils.common:get_nvgpu_memory_capacity",
    ),
    "tp_worker": Name(
        "sglang.srt.managers.tp_worker:", "broadcast_pyobj get_processor get_tokenizer"
    ),
    "custom_all_reduce_utils": Name(
        "sglang.srt.distributed.device_communicators.custom_all_reduce_utils:"
    ),
    **names_in("sglang.srt.models.registry", "ModelRegistry"),
    **names_in("sglang.srt.runtime_context", "SpawnRanks"),
    **names_in(
        "sglang.srt.managers.scheduler", Scheduler="init_all_attention_backends init_memory_pools"
    ),
}

_IN_WORKERS = SHARED_MXFP4 | NVFP4_LINEAR | MXFP8_LINEAR | ALL_REDUCE | MEMORY | _STANDALONE
_IN_LAUNCHER = LAUNCHER | SWITCHES | ATTENTION | _DRY_RUN
_NAMES = _REGISTRY | MOE_BLOCK | INDEXER_SPLIT | RESULTS | _IN_WORKERS | _IN_LAUNCHER
ENGINE = Engine(
    "SGLang", "sglang", TESTED, _NAMES, KERNELS, BACKENDS, dense_as_loaded, fuses_shared_expert=True
)
log_once = ENGINE.log


def __getattr__(name: str) -> Any:
    return ENGINE.load(name)
