"""Configs with the sizes of published models."""

import json

from sm12x_plugin.checkpoint.presets import PRESETS

_UE8M0 = PRESETS["deepseek-v4-flash"].config["quantization_config"]
_V3, _V4 = PRESETS["deepseek-v3"].config, PRESETS["deepseek-v4-flash"].config
_V32 = _V3 | dict(
    model_type="deepseek_v32",
    architectures=["DeepseekV32ForCausalLM"],
    quantization_config=_UE8M0,
    index_topk=2048,
    index_n_heads=64,
    index_head_dim=128,
)


def _without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


# Its layers have the real sizes, but there is only one of each kind.
_V41 = dict(
    model_type="deepseek_v41",
    architectures=["DeepseekV41ForCausalLM"],
    dtype="bfloat16",
    quantization_config=_UE8M0 | dict(weight_block_size=[32, 32], expert_dtype="fp4"),
    text_config=_without(
        _V4, "architectures", "quantization_config", "expert_dtype", "num_hash_layers"
    )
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
_DSPARK = dict(dspark_block_size=5, dspark_noise_token_id=128_799, dspark_markov_rank=256)
_V4_0731 = (_V4 | _DSPARK) | dict(
    dspark_target_layer_ids=[40, 41, 42], compress_ratios=[*_V4["compress_ratios"], 0, 0]
)
_V41_WHOLE = _V41 | dict(
    text_config=(_V41["text_config"] | _DSPARK)
    | dict(
        num_hidden_layers=40,
        compress_ratios=[0, 0, *[2] * 18, *[1] * 20, 0, 0, 0],
        kv_source_layer_ids=[2, 8, 14, 20],
        index_source_layer_ids=[2, 8, 14, *range(20, 40, 4)],
        candidate_source_layer_id=20,
        candidate_topk_blocks=2048,
        candidate_block_size=8,
        num_nextn_predict_layers=3,
        dspark_target_layer_ids=[37, 38, 39],
        dspark_n_routed_experts=128,
        dspark_num_experts_per_tok=3,
        engram_layer_ids=[1, 14],
        engram_num_embeddings=[384_006_168, 384_016_682],
        engram_max_ngram_size=4,
        engram_vocab_size=16_000_000,
        engram_n_heads=8,
        engram_head_dim=256,
        engram_pad_token_id=2,
        engram_compressed_vocab_size=99_092,
    )
)
_QWEN3_30B = dict(
    model_type="qwen3_moe",
    architectures=["Qwen3MoeForCausalLM"],
    dtype="bfloat16",
    quantization_config=_V3["quantization_config"],
    vocab_size=151_936,
    num_hidden_layers=48,
    hidden_size=2048,
    max_position_embeddings=40_960,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
)
CONFIGS = {
    "v4-flash-0731": _V4_0731,
    "v4.1-flash-whole": _V41_WHOLE,
    "qwen3-30b": _QWEN3_30B,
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
