"""Configs with the sizes of DeepSeek's published models."""

import json

from sm12x_plugin.checkpoint.presets import PRESETS

_UE8M0 = PRESETS["deepseek-v4-flash"].config["quantization_config"]
# The presets have what doctor reads. An engine needs these too.
_SHARED = dict(
    dtype="bfloat16",
    hidden_act="silu",
    tie_word_embeddings=False,
    rms_norm_eps=1e-6,
    rope_theta=10_000,
    topk_method="noaux_tc",
    norm_topk_prob=True,
)
_V3 = dict(
    **PRESETS["deepseek-v3"].config | _SHARED,
    rope_scaling=dict(
        type="yarn",
        factor=40,
        original_max_position_embeddings=4096,
        mscale=1.0,
        mscale_all_dim=1.0,
    ),
    num_key_value_heads=128,
    moe_layer_freq=1,
    n_group=8,
    topk_group=4,
    scoring_func="sigmoid",
    routed_scaling_factor=2.5,
)
_V32 = _V3 | dict(
    model_type="deepseek_v32",
    architectures=["DeepseekV32ForCausalLM"],
    quantization_config=_UE8M0,
    index_topk=2048,
    index_n_heads=64,
    index_head_dim=128,
)
_FLASH = dict(
    **PRESETS["deepseek-v4-flash"].config | _SHARED,
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=65_536),
    compress_rope_theta=160_000,
    num_key_value_heads=1,
    sliding_window=128,
    scoring_func="sqrtsoftplus",
    routed_scaling_factor=1.5,
)
_V4 = _FLASH | dict(expert_dtype="fp4", num_hash_layers=3)


def _without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


# Its layers have the real sizes, but there is only one of each kind.
_V41 = dict(
    model_type="deepseek_v41",
    architectures=["DeepseekV41ForCausalLM"],
    dtype="bfloat16",
    quantization_config=_UE8M0 | dict(weight_block_size=[32, 32], expert_dtype="fp4"),
    text_config=_without(_FLASH, "architectures", "quantization_config")
    | dict(
        model_type="deepseek_v41_text",
        num_hidden_layers=3,
        num_nextn_predict_layers=0,
        compress_ratios=[0, 2, 1],
        kv_source_layer_ids=[1, 2],
        index_source_layer_ids=[1, 2],
        hidden_size=5120,
        q_lora_rank=1280,
        index_n_heads=32,
        n_routed_experts=384,
        moe_intermediate_size=2304,
    ),
)
CONFIGS = {
    "v3": _V3,
    "v3.2": _V32,
    "v4-flash": _V4,
    "v4.1-flash": _V41,
    "v3.2-nvfp4": _without(_V32, "quantization_config"),
}
# As ModelOpt states it, in a file of its own.
_UNQUANTIZED = ("indexer*", "kv_a_proj_with_mqa", "kv_b_proj", "q_a_proj", "q_b_proj")
_NVFP4 = dict(
    producer=dict(name="modelopt"),
    quantization=dict(
        quant_algo="NVFP4",
        kv_cache_quant_algo="FP8",
        group_size=16,
        exclude_modules=[
            "lm_head",
            *(f"model.layers.{n}.self_attn.{name}" for n in range(61) for name in _UNQUANTIZED),
        ],
    ),
)


def write_model(root, name, **changes):
    folder = root / name
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    if name.endswith("nvfp4"):
        (folder / "hf_quant_config.json").write_text(json.dumps(_NVFP4))
    return folder
