"""Published models that can be asked about by a short name, without their files."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    # Its name on the Hub.
    name: str
    usual_ranks: int
    config: dict[str, Any]


_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
_BOTH = dict(
    dtype="bfloat16",
    hidden_act="silu",
    tie_word_embeddings=False,
    rms_norm_eps=1e-6,
    rope_theta=10_000,
    topk_method="noaux_tc",
    norm_topk_prob=True,
    vocab_size=129_280,
    qk_rope_head_dim=64,
    n_routed_experts=256,
    n_shared_experts=1,
    moe_intermediate_size=2048,
    num_nextn_predict_layers=1,
)
_V3 = _BOTH | dict(
    model_type="deepseek_v3",
    architectures=["DeepseekV3ForCausalLM"],
    quantization_config=_FP8,
    num_hidden_layers=61,
    hidden_size=7168,
    max_position_embeddings=163_840,
    num_attention_heads=128,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    v_head_dim=128,
    first_k_dense_replace=3,
    intermediate_size=18_432,
    num_experts_per_tok=8,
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
_V4_FLASH = _BOTH | dict(
    model_type="deepseek_v4",
    architectures=["DeepseekV4ForCausalLM"],
    quantization_config=_FP8 | dict(scale_fmt="ue8m0"),
    num_hidden_layers=43,
    hidden_size=4096,
    max_position_embeddings=2**20,
    num_attention_heads=64,
    head_dim=512,
    q_lora_rank=1024,
    o_lora_rank=1024,
    o_groups=8,
    compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
    index_topk=512,
    index_n_heads=64,
    index_head_dim=128,
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
    num_experts_per_tok=6,
    swiglu_limit=10.0,
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=65_536),
    compress_rope_theta=160_000,
    num_key_value_heads=1,
    sliding_window=128,
    scoring_func="sqrtsoftplus",
    routed_scaling_factor=1.5,
    expert_dtype="fp4",
    num_hash_layers=3,
)
PRESETS = {
    "deepseek-v3": Preset("deepseek-ai/DeepSeek-V3", 8, _V3),
    "deepseek-v4-flash": Preset("deepseek-ai/DeepSeek-V4-Flash", 2, _V4_FLASH),
}
